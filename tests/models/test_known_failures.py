"""Failures that people report against other ZeRO strategies."""

import contextlib
import gc
import io
import os

import lightning as L
import pytest
import torch
import transformers as hf
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import on_ranks, rank
from scenarios import Regressor, adamw, assert_same, batches, fitted, mlp, same_as_ddp, trainer, zero
from torch import nn

from lightning_zero import consolidate, full_state_dict
from lightning_zero.sharding.tensor import ShardedTensor
from models.test_hugging_face import SIZES, Language, composed, t5, vision_parts
from models.together import settled_bytes


def is_context_open():
    return type(nn.Linear(3, 3).weight) is ShardedTensor


@on_ranks(2)
def test_the_init_context_nests_and_is_closed_before_the_engine_and_optimizer_are_set_up():
    class Nesting(Regressor):
        def configure_model(self):
            with self.trainer.strategy.model_sharded_context(), self.trainer.strategy.model_sharded_context():
                super().configure_model()
            assert is_context_open() == (type(self.net[0].weight) is ShardedTensor)

        def configure_optimizers(self):
            assert not is_context_open()
            return super().configure_optimizers()

        def on_train_start(self):
            assert not is_context_open()

    def broken():
        mlp()
        raise KeyError("a typo")

    constructors = nn.Module.__init__, nn.Linear.__init__, torch.empty
    same_as_ddp(fitted(Nesting))
    with pytest.raises(KeyError, match="a typo"):
        fitted(lambda: Nesting(broken))(zero())
    assert not is_context_open() and constructors == (nn.Module.__init__, nn.Linear.__init__, torch.empty)
    same_as_ddp(fitted(Nesting))


@on_ranks(2)
def test_a_composed_model_takes_a_class_defined_in_the_context_and_parts_built_outside_without_leaking():
    def with_a_late_class():
        class Encoder(hf.ViTModel):
            def __init__(self, config):
                super().__init__(config)
                self.post_init()

        return composed(Encoder(hf.ViTConfig(image_size=8, patch_size=4, **SIZES)), vision_parts()[1])

    same_as_ddp(fitted(lambda: Language(with_a_late_class), limit_train_batches=2))
    samples = []

    class Counting(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step in (4, 16):
                size = settled_bytes()
                samples.append((size, sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())))

    # A step that leaked one of these weights would leak 3 MB.
    encoder = hf.ViTModel(hf.ViTConfig(image_size=8, patch_size=4, **{**SIZES, "intermediate_size": 2**16}))
    decoder = vision_parts()[1]
    module = Language(lambda: composed(encoder, decoder), adamw)
    trainer(zero(), callbacks=[Counting()]).fit(module, batches(32, 1))
    (early_size, early_count), (late_size, late_count) = samples
    assert late_count <= early_count and late_size < early_size + 12e6, samples


@on_ranks(2)
def test_testing_best_and_last_after_an_offloaded_fit_works_and_prints_nothing():
    class Worsening(Language):
        def validation_step(self, batch, index):
            self.log("epoch_number", float(self.current_epoch))

    def script(strategy):
        folder = type(strategy).__name__
        saving = [
            ModelCheckpoint(folder, monitor="epoch_number"),
            ModelCheckpoint(folder, save_last=True, save_top_k=0),
        ]
        arguments = {"precision": "bf16-mixed", "gradient_clip_val": 1.0, "accumulate_grad_batches": 2}
        run = trainer(strategy, max_epochs=2, callbacks=saving, **arguments)
        run.fit(Worsening(t5), batches(24), batches(8))
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
            results = {path: run.test(None, batches(8), path, verbose=False) for path in ("best", "last", None)}
        assert printed.getvalue() == "" and results[None] == results["best"] != results["last"]
        return {str(path): torch.tensor(result[0]["loss"]) for path, result in results.items()}

    same_as_ddp(script, tolerance=5e-3)


EARLY_STAGES = [{"stage": 1, "offload": False}, {"stage": 2, "offload": False}, {"stage": 2, "offload": "optimizer"}]


def trained_and_saved(path, **options):
    module, run = Regressor(optimize=adamw), trainer(zero(**options), limit_train_batches=2)
    run.fit(module, batches())
    run.save_checkpoint(path)
    return full_state_dict(module)


@on_ranks(2, nodes=2)
def test_at_stages_1_and_2_load_from_checkpoint_works_on_each_node_that_has_its_own_disk():
    os.mkdir(disk := f"node{rank()}")
    os.chdir(disk)
    for number, options in enumerate(EARLY_STAGES):
        trained = trained_and_saved(f"{number}.ckpt", **options)
        assert_same(Regressor.load_from_checkpoint(f"{number}.ckpt").state_dict(), trained, 0)


@on_ranks(2)
def test_at_stages_1_and_2_consolidated_weights_are_the_trained_ones_when_sizes_do_not_divide():
    for number, options in enumerate(EARLY_STAGES):
        trained = trained_and_saved(f"{number}.ckpt", checkpoint_layout="sharded", **options)
        assert all(each.numel() % 2 for each in trained.values())
        consolidate(f"{number}.ckpt", whole := f"{number}-{rank()}.ckpt")
        assert_same(torch.load(whole)["state_dict"], trained, 0)
