"""The real CUDA path against DDP: one rank on NCCL, and two ranks sharing a GPU over gloo."""

import copy
import gc
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from ranks import launch, on_ranks, rank
from scenarios import Regressor, adamw, assert_same, batches, sgd, trainer, zero
from torch import nn

from lightning_zero import full_state_dict
from lightning_zero.runtime.collectives import Collectives
from lightning_zero.runtime.device import CudaDevice

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
GPU = torch.device("cuda", 0)


def deep(width=67, layers=6):
    middle = (nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(nn.Linear(7, width), *middle, nn.Linear(width, 5))


def compare(script, ranks=1, tolerance=5e-5, **options):
    """Runs `script(run)`, where `run(**arguments)` makes a Trainer, under DDP and under ZeRO with small units."""
    CudaDevice.unit_numel = CudaDevice.alone_numel = 10_000
    shared = {"parallel_devices": [GPU] * ranks, "process_group_backend": "gloo" if ranks > 1 else "nccl"}
    results = []
    for make in (partial(DDPStrategy, find_unused_parameters=True), partial(zero, **options)):
        L.seed_everything(7, verbose=False)
        results.append(script(lambda make=make, **more: trainer(make(**shared), accelerator="cuda", devices=1, **more)))
    try:
        assert_same(results[1], results[0], tolerance)
    except AssertionError as error:
        raise AssertionError(f"with {options}") from error


def fit(make, **arguments):
    def script(run):
        module = make()
        run(**arguments).fit(module, batches())
        return full_state_dict(module)

    return script


SETTINGS = [
    {"offload": True},
    {"offload": False},
    {"offload": "optimizer"},
    {"offload": True, "gpu_cache": "200kB"},
    {"offload": True, "gpu_cache": "auto"},
    {"stage": 1, "offload": False},
    {"stage": 2, "offload": True},
]


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_setting_matches_ddp(ranks):
    def body():
        for options in SETTINGS:
            script = fit(partial(Regressor, deep, sgd), gradient_clip_val=0.2, accumulate_grad_batches=5)
            compare(script, ranks, **options)
            compare(fit(partial(Regressor, deep, adamw), gradient_clip_val=0.2), ranks, 2e-4, **options)

    launch(body, ranks)


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_precision_matches_ddp(ranks):
    def body():
        tolerances = {"bf16-mixed": 5e-3, "16-mixed": 2e-3, "bf16-true": 2e-2, "16-true": 4e-3, "64-true": 1e-9}
        for precision, tolerance in tolerances.items():
            for offload, accumulate in ((True, 1), (True, 2), (False, 1)):
                arguments = {"precision": precision, "gradient_clip_val": 0.2, "accumulate_grad_batches": accumulate}
                compare(fit(partial(Regressor, deep), **arguments), ranks, tolerance, offload=offload)

    launch(body, ranks)


@on_ranks(1)
def test_other_optimizers_run_on_host_slices():
    optim = torch.optim
    for make in (
        partial(optim.AdamW, fused=True),
        partial(optim.Adam, amsgrad=True, fused=True),
        partial(optim.RMSprop, lr=1e-4, foreach=True),
        optim.Adagrad,
        optim.Adafactor,
    ):
        compare(fit(partial(Regressor, deep, lambda net, make=make: make(net.parameters()))), tolerance=5e-4)


@on_ranks(1)
def test_a_forward_pass_on_the_users_own_stream():
    class Branching(Regressor):
        def forward(self, x):
            main, side = torch.cuda.current_stream(), torch.cuda.Stream()
            x = self.net[0](x)
            side.wait_stream(main)
            with side:
                x.record_stream(side)
                x = self.net[1:-1](x)
            main.wait_stream(side)
            x.record_stream(main)
            return self.net[-1](x)

    compare(fit(partial(Branching, deep), precision="bf16-mixed"), tolerance=5e-3)


@on_ranks(1)
def test_cudnn_layers_and_buffers():
    class Sequence(Regressor):
        def forward(self, x):
            x = self.net[1](self.net[0](x.view(-1, 1, 7, 1)))
            return self.net[3](self.net[2](x.flatten(1)[None])[0][0])

    def build():
        convolution = nn.Conv2d(1, 3, (3, 1), padding=(1, 0)).to(memory_format=torch.channels_last)
        return nn.ModuleList([convolution, nn.BatchNorm2d(3), nn.LSTM(21, 6, batch_first=True), nn.Linear(6, 5)])

    compare(fit(partial(Sequence, build)), tolerance=5e-4)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("offload", [True, False])
def test_save_test_resume_and_use_after_fit(ranks, offload):
    def script(run):
        module = Regressor(deep, adamw)
        first = run()
        folder = type(first.strategy).__name__
        first = run(callbacks=[ModelCheckpoint(folder, monitor="loss", save_last=True)])
        first.fit(module, batches(), batches())
        loss = first.test(module, batches(), ckpt_path="best", verbose=False)[0]["loss"]
        on_cpu = module(torch.ones(2, 7)).detach()
        resumed = Regressor(deep, adamw)
        run(max_epochs=2).fit(resumed, batches(), ckpt_path=f"{folder}/last.ckpt")
        return {"loss": torch.tensor(loss), "on_cpu": on_cpu, **full_state_dict(resumed)}

    launch(lambda: compare(script, ranks, 2e-4, offload=offload), ranks)


@on_ranks(2)
def test_ranks_that_differ_and_a_lone_read():
    class Experts(Regressor):
        def forward(self, x):
            return self.net[-1](self.net[1 + rank() + self.global_step % 3](self.net[0](x)))

        def on_train_batch_end(self, *_):
            if rank() == 0 and self.global_step == 2:
                assert self.net[0].weight.std() > 0 and self.net[0].weight.grad.std() > 0

    compare(fit(partial(Experts, deep)), 2)


@on_ranks(1)
def test_a_hugging_face_model_trains_and_generates():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=96,
        d_model=64,
        d_kv=16,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )

    class Translator(Regressor):
        def loss(self, batch):
            return self.net(input_ids=(batch[0].abs() * 20).long(), labels=(batch[1].abs() * 20).long()).loss

        def test_step(self, batch, index):
            assert self.net.generate((batch[0].abs() * 20).long(), max_new_tokens=4).is_cuda

    def script(run):
        module = Translator(lambda: T5ForConditionalGeneration(copy.deepcopy(config)))
        session = run(precision="bf16-mixed", gradient_clip_val=0.2, limit_train_batches=4, limit_test_batches=1)
        session.fit(module, batches())
        session.test(module, batches(), verbose=False)
        return full_state_dict(module)

    compare(script, tolerance=5e-3)


@on_ranks(1)
def test_offloaded_state_is_pinned_and_gpu_memory_does_not_grow_with_the_model():
    CudaDevice.unit_numel = CudaDevice.alone_numel = 2**20
    peaks = []

    class Checked(Regressor):
        def loss(self, batch):
            return F.mse_loss(self(batch[0]).float(), batch[1])

        def on_train_end(self):
            slabs = [slab for unit in self.trainer.strategy.session.engine.units for slab in unit.slabs]
            assert len(slabs) > 20 and all(slab.buffer.is_pinned() for slab in slabs)
            peaks.append(torch.cuda.max_memory_allocated())

    for layers in (24, 24, 96):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        run = trainer(zero(), accelerator="cuda", precision="bf16-mixed", limit_train_batches=3)
        run.fit(Checked(partial(deep, 1024, layers), adamw), batches())
    assert peaks[2] < peaks[1] + 2**24, peaks


@on_ranks(1)
def test_a_refusal_to_pin_leaves_cuda_usable():
    device, memory = CudaDevice(GPU), torch.zeros(2**20)
    assert device.pin(memory.data_ptr(), memory.nbytes)
    assert not device.pin(memory.data_ptr(), memory.nbytes)
    assert torch.ones(3, device=GPU).sum() == 3


@on_ranks(1)
def test_the_nccl_calls_are_valid():
    torch.distributed.init_process_group("nccl", device_id=GPU)
    collectives = Collectives(torch.distributed.new_group(backend="nccl", device_id=GPU))
    source = torch.arange(8.0, device=GPU)
    for call in (collectives.all_gather, collectives.reduce_scatter, lambda *t: collectives.all_to_all(*t, [8], [8])):
        out = torch.zeros_like(source)
        call(out, source)()
        collectives.all_reduce(out)()
        collectives.broadcast(out.view(torch.uint8))()
        assert torch.equal(out, source)
