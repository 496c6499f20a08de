import ctypes
import gc
import json
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from ranks import launch
from torch import nn

from lightning_zero import ZeroStrategy
from lightning_zero.cli.model_size import parse_count
from lightning_zero.engine.options import Offload
from lightning_zero.estimate import SETTINGS, ModelSize, Run, Setting, estimate

WRITTEN = Path(__file__).parents[1] / "foreign/written"
OFFLOAD = {Offload.NOTHING: False, Offload.OPTIMIZER: "optimizer", Offload.EVERYTHING: True}


def host_memory():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    # Pages that ranks share count once. A forked rank's other pages become its own as it writes to them.
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(("Anonymous", "Pss_Shmem")))


class Stack(pl.LightningModule):
    def __init__(self, width, layers, frozen):
        super().__init__()
        self.width, self.layers, self.frozen, self.host = width, layers, frozen, 0

    def configure_model(self):
        self.net = nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(self.layers)))
        self.net[: self.frozen].requires_grad_(False)

    def training_step(self, batch, _):
        return self.net(batch).float().square().mean()

    def on_after_backward(self):
        if self.global_step:
            self.host = max(self.host, host_memory())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def measure(run, setting, width, layers, frozen=0):
    """The model's size, and how much the process grew to train it."""
    for model in (Stack(8, 1, 0), Stack(width, layers, frozen)):  # the first loads libraries and compiles kernels
        before = host_memory()
        pl.Trainer(
            accelerator=run.accelerator,
            devices=run.devices,
            strategy=ZeroStrategy(setting.stage, OFFLOAD[setting.offload], master_weights=run.master_weights),
            precision=run.precision,
            accumulate_grad_batches=1 + run.accumulates,
            max_steps=2,
            barebones=True,
        ).fit(model, torch.utils.data.DataLoader(torch.ones(8, model.width)))
    layer = width * (width + 1)
    return ModelSize(layers * layer, (layers - frozen) * layer, width * width), model.host - before


@pytest.mark.parametrize(
    ("run", "stage", "frozen"),
    [
        (Run("cpu", 2, precision="32-true"), 3, 0),
        (Run("cpu", 2, precision="bf16-mixed"), 2, 12),
        (Run("cpu", 2, precision="32-true", accumulates=True), 1, 0),
        (Run("cpu", 1, precision="bf16-true", master_weights=True), 3, 0),
    ],
)
def test_within_a_tenth_of_the_measured_memory(run, stage, frozen):
    setting = Setting(stage, Offload.NOTHING)
    for size, measured in launch(lambda: measure(run, setting, 1024, 32, frozen), run.devices):
        assert estimate(size, run, setting).device == pytest.approx(measured, rel=0.1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("setting", [SETTINGS[2], *SETTINGS[-2:]], ids=str)
def test_within_a_tenth_on_a_gpu(setting):
    ((size, host, device),) = launch(lambda: (*measure(Run(), setting, 4096, 64), torch.cuda.max_memory_allocated()), 1)
    memory = estimate(size, Run(), setting)
    assert 0.9 * memory.state <= device <= 1.1 * memory.device, (memory, device)
    if memory.host:
        assert memory.host == pytest.approx(host, rel=0.1)


@pytest.mark.parametrize("text", ["1.3B", "1.3b", " 1.3 B", "1300M", "1.3e9", "1,300,000,000", "1_300_000_000"])
def test_counts(text):
    assert parse_count(text) == 1_300_000_000


@pytest.mark.parametrize(
    ("hardware", "line"),
    [
        ("--gpus 8", "stage=1"),
        ("--gpus 2", "stage=3"),
        ("--gpus 2 --nodes 4 --gpu-memory 24GB --precision bf16-true --master-weights", "stage=3, master_weights=True"),
        ("--gpu-memory 24GB", 'stage=1, offload="optimizer", gpu_cache="auto"'),
        ("--gpu-memory 24GB --activations 16GB", 'stage=3, offload=True, gpu_cache="auto"'),
        ("--trainable 20M", "stage=1"),
    ],
)
def test_the_first_setting_that_fits_is_suggested(hardware, line, command):
    printed = command("estimate", "7B", *hardware.split()).splitlines()[-1]
    assert printed == f"ZeroStrategy({line})"
    assert isinstance(eval(printed), ZeroStrategy)


def test_when_nothing_fits(command):
    printed = command("estimate", "70B", "--host-memory", "128GiB", code=5)
    assert "no: host" in printed and "No setting fits" in printed


def test_from_a_checkpoint(command):
    assert "89 parameters, 74 trainable" in command("estimate", WRITTEN / "deepspeed_stage_3.ckpt")


def test_from_a_hugging_face_config(command, tmp_path):
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert "124,439,808 parameters" in command("estimate", tmp_path)
    (tmp_path / "other.json").write_text('{"model_type": "mine"}')
    assert "'mine'" in command("estimate", tmp_path / "other.json", code=1)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("7GB", 3, "neither a parameter count"),
        ("1,3B", 3, "neither a parameter count"),
        ("7B --gpu-memory 80", 2, "such as 80GB"),
        ("7B --gpus 0", 2, "positive count"),
        ("7B --trainable 8B", 2, "more than the model's"),
    ],
)
def test_bad_input(arguments, code, message, command):
    assert message in command("estimate", *arguments.split(), code=code)
