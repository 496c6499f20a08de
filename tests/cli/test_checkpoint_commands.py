import ctypes
import io
import json
import os
import shutil
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import fsspec
import pytest
import torch
from ranks import launch
from safetensors.torch import load, load_file

from lightning_zero.cli import main

GOLDEN = Path(__file__).parents[1] / "checkpoint/golden"
WRITTEN = Path(__file__).parents[1] / "foreign/written"
DEEPSPEED = WRITTEN / "deepspeed_stage_3.ckpt"
SOURCES = {
    "lightning-zero, file": GOLDEN / "file.ckpt",
    "lightning-zero, sharded": GOLDEN / "sharded.ckpt",
    "DeepSpeed": DEEPSPEED,
    "FSDP, sharded": WRITTEN / "fsdp2.ckpt",
}


def weights_of(source):
    if source.parent == GOLDEN:
        return torch.load(GOLDEN / "file.ckpt")["state_dict"]
    return torch.load(source.with_suffix(".live.pt"))["weights"]


def assert_identical(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("kind", SOURCES)
def test_every_format_is_inspected_verified_and_consolidated(kind, command, tmp_path):
    source, expected = SOURCES[kind], weights_of(SOURCES[kind])
    facts = json.loads(command("inspect", source, "--json"))
    assert facts["format"] == kind
    assert {name: each["shape"] for name, each in facts["tensors"].items()} == {
        name: list(each.shape) for name, each in expected.items()
    }
    assert all(name in command("inspect", source, "--tensors") for name in (kind, "exp_avg", next(iter(expected))))
    assert "is whole" in command("verify", source)
    command("consolidate", source, tmp_path / "new folder/é.ckpt")
    command("consolidate", source, tmp_path / "new folder/é.safetensors")
    checkpoint = torch.load(tmp_path / "new folder/é.ckpt")
    assert checkpoint["optimizer_states"] and checkpoint["global_step"] == facts["step"]
    assert_identical(checkpoint["state_dict"], expected)
    assert_identical(load_file(tmp_path / "new folder/é.safetensors"), expected)
    assert len(os.listdir(tmp_path / "new folder")) == 2


def test_weights_only_in_another_dtype_keeps_ties_and_integers(command, tmp_path):
    command("consolidate", DEEPSPEED, tmp_path / "one.ckpt", "--weights-only", "--dtype", "bf16")
    checkpoint = torch.load(tmp_path / "one.ckpt")
    assert "hyper_parameters" in checkpoint and not {"optimizer_states", "lr_schedulers"} & checkpoint.keys()
    weights = checkpoint["state_dict"]
    assert_identical(weights, {k: v.bfloat16() if k != "batches" else v for k, v in weights_of(DEEPSPEED).items()})
    assert weights["head.weight"].data_ptr() == weights["embed.weight"].data_ptr()


@pytest.mark.parametrize("dtype", [None, "float16"])
def test_awkward_tensors_reach_safetensors(dtype, command, tmp_path):
    base = torch.randn(1100, 2000)
    weights = {
        "flag": torch.tensor([True, False, True]),
        "blocks": base,
        "transposed": base.t(),
        "offset": base[7:9],
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "eight_bits": torch.randn(5).to(torch.float8_e4m3fn),
    }
    torch.save(weights, tmp_path / "bare.pt")
    command("consolidate", tmp_path / "bare.pt", tmp_path / "one.safetensors", *(["--dtype", dtype] if dtype else []))
    expected = {name: each.half() if dtype and each.is_floating_point() else each for name, each in weights.items()}
    assert_identical(load_file(tmp_path / "one.safetensors"), expected)


def test_what_safetensors_cannot_hold_is_named(command, tmp_path):
    torch.save({"state_dict": {"layer._extra_state": {"a": 1}}}, tmp_path / "a.ckpt")
    assert "layer._extra_state" in command("consolidate", tmp_path / "a.ckpt", tmp_path / "b.safetensors", code=1)


def test_writing_to_a_url(command):
    command("consolidate", DEEPSPEED, "memory://cli/one.safetensors")
    command("consolidate", DEEPSPEED, "memory://cli/one.safetensors", code=4)
    store = fsspec.filesystem("memory")
    assert_identical(load(store.cat_file("/cli/one.safetensors")), weights_of(DEEPSPEED))
    store.rm("/cli", recursive=True)


def test_stripping_a_prefix(command, tmp_path):
    source, target = tmp_path / "a.ckpt", tmp_path / "b.safetensors"
    weights = {
        "model.model.w": torch.ones(1),
        "model.w": torch.zeros(1),
        "loss.w": torch.ones(2),
        "net.loss.w": torch.ones(3),
    }
    torch.save({"state_dict": weights}, source)
    assert "They start with loss, model, net" in command("consolidate", source, target, "--strip-prefix", "x.", code=2)
    assert "net.loss.w would take" in command("consolidate", source, target, "--strip-prefix", "net.", code=2)
    command("consolidate", source, target, "--strip-prefix", "model")
    assert_identical(
        load_file(target), dict(zip(["model.w", "w", "loss.w", "net.loss.w"], weights.values(), strict=True))
    )


def test_nothing_is_overwritten_unless_asked(command, tmp_path):
    target = tmp_path / "one.ckpt"
    target.write_text("mine")
    assert "--force" in command("consolidate", DEEPSPEED, target, code=4)
    assert target.read_text() == "mine"
    command("consolidate", DEEPSPEED, target, "--force")
    assert_identical(torch.load(target)["state_dict"], weights_of(DEEPSPEED))
    assert "source itself" in command("consolidate", target, target, "--force", "--weights-only", code=2)
    assert "is a folder" in command("consolidate", target, tmp_path, "--force", code=2)


@pytest.mark.parametrize("target", ["old.ckpt", "old.safetensors"])
def test_damage_fails_verify_and_leaves_the_old_target(target, command, tmp_path):
    source = shutil.copytree(GOLDEN / "sharded.ckpt", tmp_path / "source.ckpt")
    part = max(source.glob("*.part"))
    part.write_bytes(bytes(byte ^ 1 for byte in part.read_bytes()))
    (tmp_path / target).write_text("mine")
    command("inspect", source)
    assert part.name in command("verify", source, code=1)
    assert part.name in command("consolidate", source, tmp_path / target, "--force", code=1)
    assert (tmp_path / target).read_text() == "mine" and len(os.listdir(tmp_path)) == 2


def test_exit_codes(command, tmp_path):
    assert "does not exist" in command("verify", tmp_path / "none.ckpt", code=3)
    assert "not a checkpoint" in command("inspect", __file__, code=1)
    assert "invalid choice" in command("consolidate", DEEPSPEED, tmp_path / "a.ckpt", "--dtype", "int4", code=2)
    assert "usage" in command(code=2)


def test_pickled_objects_need_trust(command, tmp_path):
    torch.save({"state_dict": {"w": torch.ones(1)}, "hyper_parameters": {"r": Fraction(1, 3)}}, tmp_path / "a.ckpt")
    assert "pass --trust" in command("consolidate", tmp_path / "a.ckpt", tmp_path / "b.ckpt", code=1)
    command("consolidate", tmp_path / "a.ckpt", tmp_path / "b.ckpt", "--trust")
    assert torch.load(tmp_path / "b.ckpt", weights_only=False)["hyper_parameters"] == {"r": Fraction(1, 3)}


def test_progress_shows_only_on_a_terminal(command, monkeypatch):
    assert "Verifying" not in command("verify", DEEPSPEED)
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    main(["verify", str(DEEPSPEED)])
    assert "Verifying" in terminal.getvalue()


def peak_memory():
    return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().split("\n") if "VmHWM" in line)


def test_commands_stream(tmp_path):
    torch.save({"state_dict": {f"w{number}": torch.ones(2**24) for number in range(3)}}, tmp_path / "a.ckpt")

    def growth():
        ctypes.CDLL(None).mallopt(-3, 2**20)  # M_MMAP_THRESHOLD: freed blocks leave the process and are not counted
        main(["consolidate", str(DEEPSPEED), "warm.ckpt", "--dtype", "bf16"])
        before = peak_memory()
        for arguments in (["b.ckpt"], ["c.ckpt", "--dtype", "bf16"], ["d.safetensors", "--dtype", "bf16"]):
            assert main(["consolidate", "a.ckpt", *arguments]) == 0
        assert main(["verify", "b.ckpt"]) == 0
        return (peak_memory() - before) * 1024

    assert launch(growth, 1, folder=tmp_path)[0] < 2**26  # one tensor of the three


def test_it_runs_as_a_program(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "lightning_zero.cli", "verify", "x"], cwd=tmp_path, capture_output=True
    )
    assert done.returncode == 3 and len(done.stderr.splitlines()) == 1


def test_the_models_and_optimizers_of_a_fabric_checkpoint_are_found(command, tmp_path):
    model, source = torch.nn.Linear(3, 2), tmp_path / "fabric.ckpt"
    optimizer = torch.optim.Adam([model.weight])
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "adam": optimizer.state_dict(), "metrics": {"loss": torch.tensor(1.0)}}
    torch.save(state, source)
    assert "8 parameters, 6 trainable" in command("estimate", source)
    facts = json.loads(command("inspect", source, "--json"))
    assert list(facts["tensors"]) == ["weight", "bias"] and len(facts["optimizers"]) == 1

    torch.save({**state, "critic": torch.nn.Linear(2, 1).state_dict()}, source)
    assert "critic.weight" in command("inspect", source, "--tensors")
    assert "model, critic" in command("consolidate", source, tmp_path / "no.ckpt", "--strip-prefix=model", code=2)
    command("consolidate", source, tmp_path / "half.ckpt", "--dtype=bf16", "--weights-only")
    half = torch.load(tmp_path / "half.ckpt")
    assert list(half) == ["model", "metrics", "critic"] and half["critic"]["bias"].dtype is torch.bfloat16
    assert half["model"]["weight"].equal(model.weight.bfloat16())
