"""Real model code, from small configs and from files."""

import copy
from functools import partial

import lightning as L
import peft
import pytest
import torch
import transformers as hf
from ranks import rank
from scenarios import Regressor, assert_same, batches, fitted, same_as_ddp, trainer, zero
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.t5.modeling_t5 import T5Block

from lightning_zero import full_state_dict, gathered
from models.together import Scenarios, private_bytes, settled_bytes, units_of

scenario = Scenarios()
SIZES = {"hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {"vocab_size": 31, "max_position_embeddings": 32, **SIZES}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def t5():
    config = hf.T5Config(vocab_size=31, d_model=12, d_kv=5, d_ff=19, num_layers=1, num_heads=2, **TOKENS)
    return hf.T5ForConditionalGeneration(config)


def llama(**changes):
    config = hf.LlamaConfig(**{**TEXT, "num_key_value_heads": 1, "tie_word_embeddings": True, **changes})
    return hf.LlamaForCausalLM(config)


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**TEXT))


def mixtral():
    sizes = {**TEXT, "hidden_size": 16, "intermediate_size": 24, "num_key_value_heads": 1}
    return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_local_experts=5, output_router_logits=True))


def vision_parts():
    encoder = hf.ViTModel(hf.ViTConfig(image_size=8, patch_size=4, **SIZES))
    return encoder, hf.BertLMHeadModel(hf.BertConfig(**TEXT, is_decoder=True, add_cross_attention=True))


def composed(encoder, decoder):
    model = hf.VisionEncoderDecoderModel(encoder=encoder, decoder=decoder)
    model.config.update(TOKENS)
    model.generation_config.update(**TOKENS)
    return model


def vision():
    return composed(*vision_parts())


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 19}
    sizes = {f"{part}_{name}": size for name, size in sizes.items() for part in ("encoder", "decoder")}
    sizes |= {"vocab_size": 31, "d_model": 12, "num_mel_bins": 3, "max_source_positions": 4, "max_target_positions": 16}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**sizes, **TOKENS, begin_suppress_tokens=None))


def inputs(model, batch):
    x = batch[0]
    shapes = {"pixel_values": (3, 8, 8), "input_features": (3, 8)}
    if shape := shapes.get(model.main_input_name):
        return {model.main_input_name: x.repeat(1, 30)[:, : torch.Size(shape).numel()].reshape(-1, *shape)}
    return {"input_ids": tokens(x)}


def tokens(x):
    return 3 + (x.abs() * 100).long() % 28


class Language(Regressor):
    def configure_model(self):
        super().configure_model()
        self.net.train()

    def loss(self, batch):
        return self.net(**inputs(self.net, batch), labels=tokens(-batch[0].flip(1))).loss

    def on_train_end(self):
        if self.net.can_generate():
            batch = next(iter(batches()))
            self.generated = self.net.eval().generate(**inputs(self.net, batch), max_new_tokens=2 + rank())


def trains_alike(build, tolerance=2e-5, options=None, make=Language, **arguments):
    def script(strategy):
        module = make(build)
        trainer(strategy, limit_train_batches=2, **arguments).fit(module, batches())
        return {**full_state_dict(module), "generated": getattr(module, "generated", 0)}

    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with units_of(512):
        same_as_ddp(script, tolerance, **options or {})


def saved(build):
    """The folder to which rank 0 has saved the model."""
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    if rank() == 0:
        build().save_pretrained(build.__name__)
    torch.distributed.barrier()
    return build.__name__


@scenario
def from_configs_and_from_files():
    for build in (t5, llama, bert, mixtral, vision, whisper):
        trains_alike(build)
        trains_alike(partial(type(build()).from_pretrained, saved(build)), 5e-3, precision="bf16-mixed")


@scenario
def from_a_file_with_a_new_head_and_another_dtype():
    load = hf.BertForSequenceClassification.from_pretrained

    class Classifier(Language):
        def loss(self, batch):
            return self.net(tokens(batch[0]), labels=batch[1].argmax(1)).loss

    trains_alike(partial(load, saved(bert), num_labels=5, dtype=torch.float64), make=Classifier)
    trains_alike(partial(hf.LlamaForCausalLM.from_pretrained, saved(llama), dtype=torch.bfloat16), 2e-2)


@scenario
def from_a_file_in_the_constructor():
    def make(build):
        module = Language()
        module.net = build()
        return module

    trains_alike(partial(hf.AutoModelForSeq2SeqLM.from_pretrained, saved(t5)), make=make)


@scenario
def from_a_file_that_only_rank_0_reads():
    for build in (llama, t5):
        load = partial(type(build()).from_pretrained, saved(build))
        trains_alike(build if rank() else load)


@scenario
def with_a_device_map():
    load = partial(hf.LlamaForCausalLM.from_pretrained, saved(llama))
    trains_alike(partial(load, device_map="cpu"))
    trains_alike(partial(load, device_map="auto"))
    with pytest.raises(RuntimeError, match="device_map"):
        places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
        places["model.layers"] = "disk"
        fitted(partial(Language, partial(load, device_map=places, offload_folder=f"disk{rank()}")))(zero())


@scenario
def with_gradient_checkpointing():
    def build(reentrant):
        model = t5()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    trains_alike(partial(build, reentrant=False))
    # DDP itself refuses the reentrant kind where it looks for unused parameters.
    results = []
    for make in (t5, partial(build, reentrant=True)):
        L.seed_everything(7, verbose=False)
        results.append(fitted(partial(Language, make), limit_train_batches=2)(zero()))
    assert_same(*results)


@scenario
def with_activation_checkpointing_and_the_default_cache():
    trains_alike(llama, options={"activation_checkpointing": LlamaDecoderLayer})
    trains_alike(t5, 5e-3, options={"activation_checkpointing": T5Block}, precision="bf16-mixed")


@scenario
def with_compiled_blocks():
    def build():
        model = llama(use_cache=False)
        for layer in model.model.layers:
            layer.compile(backend="aot_eager", fullgraph=True)
        return model

    same_as_ddp(
        fitted(partial(type("Silent", (Language,), {"on_train_end": lambda _: None}), build), limit_train_batches=2)
    )


@scenario
def with_resized_embeddings():
    def resized(build, size):
        model = build()
        model.resize_token_embeddings(size)
        return model

    def between_fits(strategy):
        module = Language(llama)
        trainer(strategy, limit_train_batches=1).fit(module, batches())
        module.net.resize_token_embeddings(37, mean_resizing=False)
        trainer(type(strategy)(), limit_train_batches=1).fit(module, batches())
        return full_state_dict(module)

    trains_alike(partial(resized, llama, 35))
    trains_alike(partial(resized, bert, 33))
    same_as_ddp(between_fits)


@scenario
def saved_by_save_pretrained():
    for build, savers in ((t5, (0,)), (mixtral, (0, 1)), (bert, (0,))):

        class Saving(Language):
            def on_train_epoch_end(self, savers=savers):
                if rank() in savers:
                    self.net.save_pretrained("during", max_shard_size="10KB")

        module = Saving(build)
        trainer(zero(), limit_train_batches=1).fit(module, batches())
        if rank() in savers:
            module.net.save_pretrained("after")
        with gathered(module):
            module.net.save_pretrained("gathered")
        expected = full_state_dict(module.net)
        for folder in ("during", "after", "gathered"):
            assert_same(type(module.net).from_pretrained(folder).state_dict(), expected, 0)
        torch.distributed.barrier()


def lora(**options):
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(llama(), config)


@scenario
def lora_trains_and_merges():
    class Merging(Language):
        def on_train_batch_end(self, *_):
            self.net.merge_adapter()
            self.net.unmerge_adapter()

        def on_train_end(self):
            self.net = self.net.merge_and_unload(safe_merge=True)

    trains_alike(partial(lora, modules_to_save=["norm"], lora_dropout=0.1), make=Merging)
    trains_alike(partial(lora, use_dora=True), make=Merging)
    trains_alike(partial(lora, init_lora_weights="pissa"), 5e-3, precision="bf16-mixed")


@scenario
def lora_adapters_are_saved_and_loaded():
    module = Language(lora)
    trainer(zero(), limit_train_batches=2).fit(module, batches())
    if rank() == 0:
        module.net.save_pretrained("adapter")
    expected = {name: each for name, each in full_state_dict(module).items() if "lora" in name}
    again = Language(lambda: peft.PeftModel.from_pretrained(llama(), "adapter"))
    trainer(zero()).validate(again, batches(8), verbose=False)
    assert_same({name: each for name, each in full_state_dict(again).items() if "lora" in name}, expected, 0)
    merged = copy.deepcopy(module.net).merge_and_unload().state_dict()
    assert_same(full_state_dict(module.net.merge_and_unload()), merged, 0)


@scenario
def from_pretrained_never_holds_the_whole_model():
    def large():
        return llama(hidden_size=512, intermediate_size=1024, num_hidden_layers=12).bfloat16()

    folder, samples = saved(large), []

    def build():
        before = settled_bytes()
        hook = torch.nn.modules.module.register_module_parameter_registration_hook
        with hook(lambda *_: samples.append(private_bytes() - before)):
            # The change of dtype makes each weight a copy, where otherwise it would be a mapped file.
            model = hf.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        assert max(samples) < 0.65 * sum(each.nbytes for each in model.parameters())
        return torch.nn.Linear(7, 5)

    trainer(zero()).validate(Regressor(build), batches(8), verbose=False)


def test_hugging_face_models_train_as_under_ddp():
    scenario.run(2)
