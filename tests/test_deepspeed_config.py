import ast
import importlib.util
import inspect
import json
import re
import warnings
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy
from ranks import launch
from torch import nn

from lightning_zero import ZeroStrategy, full_state_dict
from lightning_zero.adapters.deepspeed_config import translate
from lightning_zero.engine.options import Offload

pytestmark = pytest.mark.filterwarnings("ignore:These DeepSpeed settings")

# As people write them for Hugging Face's Trainer.
SAVED = """{
  "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16, "hysteresis": 2},
  "bf16": {"enabled": "auto"},
  "zero_optimization": {
    "stage": 3,
    "offload_optimizer": {"device": "cpu", "pin_memory": true},
    "offload_param": {"device": "cpu"},
    "reduce_bucket_size": 5e8,
    "stage3_prefetch_bucket_size": "auto"
  },
  "aio": {"block_size": 262144},
  "gradient_accumulation_steps": "auto",
  "gradient_clipping": "auto",
  "train_batch_size": "auto"
}"""


def arguments(stage, offload=False, **rest):
    return {"stage": stage, "offload": offload, "master_weights": True, **rest}


def zero(**keys):
    return {"zero_optimization": {"stage": 3, **keys}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(encoding, tmp_path):
    (tmp_path / "ds.json").write_text(SAVED, encoding=encoding, newline="\r\n")
    with pytest.warns(UserWarning, match="reduce_bucket_size, .*aio") as caught:
        assert translate(tmp_path / "ds.json") == arguments(3, True)
    assert len(caught) == 1


def test_the_config_in_lightnings_environment_variable(tmp_path, monkeypatch):
    (tmp_path / "ds.json").write_text(json.dumps(zero()))
    monkeypatch.setenv("PL_DEEPSPEED_CONFIG_PATH", str(tmp_path / "ds.json"))
    assert translate() == arguments(3)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, arguments(2)),
        ({"stage": 1, "offload_optimizer": True}, arguments(1, "optimizer")),
        ({"stage": 3, "offload_optimizer": True, "offload_parameters": True}, arguments(3, True)),
        ({"stage": 2, "offload_parameters": True}, arguments(2)),
        ({"timeout": timedelta(1), "master_weights": False}, arguments(2, timeout=timedelta(1), master_weights=False)),
        ({"config": zero(offload_optimizer={"device": "none"}, offload_param=None)}, arguments(3)),
        ({"config": zero(offload_optimizer={"pin_memory": True})}, arguments(3)),
        ({"config": zero(stage="2", cpu_offload=True)}, arguments(2, "optimizer")),
        ({"config": zero(stage=2.0, cpu_offload="false")}, arguments(2)),
        ({"config": zero() | {"bf16": {"enabled": " Auto"}}}, arguments(3)),
        ({"config": zero(), "stage": 1, "offload_optimizer": True}, arguments(3)),
        ({"config": zero() | {"fp16": {"enabled": False, "loss_scale": 128}, "amp": {"enabled": False}}}, arguments(3)),
        ({"config": zero() | {"gradient_accumulation_steps": 1, "train_batch_size": 64}}, arguments(3)),
    ],
)
def test_what_is_honoured(given, expected):
    assert translate(**given) == expected
    assert ZeroStrategy(**expected).options.stage == expected["stage"]


def test_the_strategy_is_built_quietly_when_nothing_is_ignored():
    with warnings.catch_warnings(action="error"):
        options = ZeroStrategy.from_deepspeed(stage=2, offload_optimizer=True).options
    assert (options.stage, options.offload, options.master_weights) == (2, Offload.OPTIMIZER, True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": {"type": "Adam", "params": {"lr": 3e-5}}}, "AdamW(self.parameters(), lr=3e-05, weight_decay=0)"),
        ({"optimizer": {"type": "OneBitAdam", "params": {"cuda_aware": True}}}, "(self.parameters(), weight_decay=0)"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "torch.optim.Adam(self.parameters())"),
        ({"optimizer": {"type": "OneBitLamb"}}, "an equivalent of OneBitLamb"),
        ({"scheduler": {"type": "WarmupLR"}}, '"interval": "step"'),
        ({"gradient_clipping": 1.0}, "Trainer(gradient_clip_val=1.0)"),
        ({"gradient_accumulation_steps": 4}, "Trainer(accumulate_grad_batches=4)"),
        ({"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2}, "accumulate_grad_batches=64 // "),
        ({"bfloat16": {"enabled": True}}, 'Trainer(precision="bf16-true")'),
        ({"fp16": {"enabled": "true"}}, 'Trainer(precision="16-mixed")'),
        ({"fp16": {"enabled": "auto", "initial_scale_power": 8}}, "GradScaler(init_scale=2**8)"),
        ({"activation_checkpointing": {"cpu_checkpointing": True}}, "save_on_cpu"),
        ({"gradient_cliping": 1}, "gradient_cliping is not a DeepSpeed setting. Did you mean gradient_clipping?"),
        ({"stage": 2}, "Did you mean zero_optimization.stage?"),
        (zero(offload_param={"device": "nvme"}), "zero_optimization.offload_param.device='nvme': NVMe"),
        (zero(offload_optimizer={"device": "CPU "}), "use cpu or none"),
        (zero(offload_optimizer={"device": "cpu", "ratio": 0.3}), "gpu_cache"),
        (zero(offload_optimizer=True), "must be a section"),
        (zero(zero_quantized_weights=True), "zero_quantized_weights"),
        (zero(stage=0), 'strategy="ddp"'),
        (zero(stage="auto"), "must be 1, 2 or 3, not 'auto'"),
    ],
)
def test_refused_keys_come_with_the_line_to_write(keys, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        translate(zero() | keys)


def test_refused_flags_are_listed_together():
    with pytest.raises(ValueError) as caught:
        translate(
            zero_optimization=False,
            offload_optimizer=True,
            offload_optimizer_device="nvme",
            remote_device="nvme",
            cpu_checkpointing=True,
            exclude_frozen_parameters=True,
            loss_scale=128,
            stages=3,
        )
    lines = str(caught.value).splitlines()[1:]
    expected = "remote_device", "save_on_cpu", "on_save_checkpoint", "init_scale=128", "mean stage?", "ddp", "NVMe"
    assert all(part in line for part, line in zip(expected, lines, strict=True))


@pytest.mark.parametrize(
    ("text", "message"), [('{\n"a": 1,\n}', "line [23]"), ("[]", "one JSON object"), ('{"a": 1, "a": 2}', "'a' twice")]
)
def test_bad_files(text, message, tmp_path):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(ValueError, match=f"ds.json.*{message}"):
        translate(tmp_path / "ds.json")


def test_every_default_of_lightnings_strategy_is_taken():
    defaults = {name: each.default for name, each in inspect.signature(DeepSpeedStrategy).parameters.items()}
    assert ZeroStrategy(**translate(**defaults)).options.stage == 2


@pytest.mark.parametrize(
    ("file", "name", "section"),
    [
        ("zero/config.py", "DeepSpeedZeroConfig", "zero_optimization"),
        ("zero/offload_config.py", "DeepSpeedZeroOffloadParamConfig", "zero_optimization.offload_param"),
        ("zero/offload_config.py", "DeepSpeedZeroOffloadOptimizerConfig", "zero_optimization.offload_optimizer"),
        ("precision_config.py", "DeepSpeedBF16Config", "bf16"),
        ("precision_config.py", "DeepSpeedFP16Config", "fp16"),
    ],
)
def test_every_field_in_deepspeeds_source_is_known(file, name, section):
    if (package := importlib.util.find_spec("deepspeed")) is None:
        pytest.skip("needs DeepSpeed's source")
    tree = ast.parse((Path(package.origin).parent / "runtime" / file).read_text())
    (model,) = (node for node in tree.body if getattr(node, "name", None) == name)
    keys = {node.target.id: False for node in model.body if isinstance(node, ast.AnnAssign)}
    keys |= {node.value.value: False for node in ast.walk(model) if getattr(node, "arg", None) == "alias"}
    config = {"unheard_of": 1, **keys}
    for part in reversed(section.split(".")):
        config = {part: config}
    with pytest.raises(ValueError) as caught:
        translate(config)
    assert re.findall(r"(\w+) is not a DeepSpeed setting", str(caught.value)) == ["unheard_of"]


def test_the_replacement_for_cpu_checkpointing_trains_the_same_weights():
    def compare():
        class Model(LightningModule):
            def __init__(self, saving):
                super().__init__()
                torch.manual_seed(0)
                self.net, self.saving = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), saving

            def training_step(self, batch, _):
                with self.saving():
                    return self.net(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        models = Model(nullcontext), Model(torch.autograd.graph.save_on_cpu)
        for model, strategy in zip(models, ("ddp", ZeroStrategy(activation_checkpointing=[nn.Linear])), strict=True):
            trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, max_steps=2, barebones=True)
            trainer.fit(model, torch.utils.data.DataLoader(torch.arange(12.0).view(4, 3)))
        torch.testing.assert_close(dict(full_state_dict(models[1])), dict(models[0].state_dict()))

    launch(compare, 2)
