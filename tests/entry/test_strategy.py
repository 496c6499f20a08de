"""Arguments, names, namespaces, and what the strategy tells its user."""

import ast
import csv
import io
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from ranks import on_ranks, rank
from scenarios import Regressor, assert_same, batches, ddp, fitted, mlp, sgd, trainer, zero
from torch import nn

import lightning_zero
from lightning_zero import ZeroMonitor, ZeroStrategy, full_state_dict
from lightning_zero.engine.options import Offload
from lightning_zero.runtime import host, progress
from lightning_zero.runtime.device import CudaDevice
from lightning_zero_kernels import reference


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stage": 0}, "strategy='ddp'"),
        ({"stage": "3"}, "1, 2 or 3"),
        ({"offload": "nvme"}, "False, 'optimizer' or True"),
        ({"gpu_cache": "1GB"}, "offload=True"),
        ({"offload": True, "gpu_cache": "lots"}, "'40GB'"),
        ({"offload": True, "gpu_cache": 0.5}, "number of bytes"),
        ({"activation_checkpointing": True}, r"activation_checkpointing=\[Block\]"),
        ({"activation_checkpointing": [nn.Tanh()]}, "module classes"),
        ({"checkpoint_layout": "folder"}, '"file" or "sharded"'),
        ({"master_weights": "yes"}, "True or False"),
        ({"offload_optimizer": True}, "offload_optimizer"),
    ],
)
def test_a_bad_argument_says_what_to_write(arguments, message):
    for strategy in (ZeroStrategy, lightning_zero.fabric.ZeroStrategy):
        with pytest.raises((TypeError, ValueError), match=message):
            strategy(**arguments)


@pytest.mark.parametrize(("text", "size"), [("40GB", 4e10), (" 1.5 gib", 1.5 * 2**30), ("512MB", 512e6), (4e9, 4e9)])
def test_sizes(text, size):
    assert ZeroStrategy(offload=True, gpu_cache=text).options.gpu_cache == size


def test_names_and_deepspeeds_arguments():
    for make in (L.Trainer, L.Fabric):
        options = make(strategy="zero_stage_2_offload", accelerator="cpu").strategy.options
        assert (options.stage, options.offload) == (2, Offload.OPTIMIZER)
    options = ZeroStrategy.from_deepspeed(stage=3, offload_optimizer=True, offload_parameters=True).options
    assert (options.stage, options.offload, options.master_weights) == (3, Offload.EVERYTHING, True)


@on_ranks(2)
def test_the_pytorch_lightning_namespace():
    import pytorch_lightning as pl

    from lightning_zero.pytorch_lightning import ZeroStrategy as Other

    with pytest.raises(ValueError, match=r"lightning_zero\.pytorch_lightning\.ZeroStrategy"):
        pl.Trainer(strategy=ZeroStrategy())
    with pytest.raises(ValueError, match=r"`lightning\.pytorch` takes `lightning_zero\.ZeroStrategy`"):
        L.Trainer(strategy=Other())

    class Old(pl.LightningModule):
        def configure_model(self):
            self.net = mlp()

        def training_step(self, batch):
            return (self.net(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return sgd(self.net)

    results = []
    for strategy in ("ddp", "zero_stage_3_offload"):
        pl.seed_everything(7, verbose=False)
        module, quiet = Old(), {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        run = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **quiet)
        run.fit(module, batches())
        run.save_checkpoint("saved.ckpt")
        results.append(full_state_dict(module))
    assert_same(*results)
    assert_same(torch.load("saved.ckpt")["state_dict"], results[1], 0)


@on_ranks(2)
def test_the_monitor_logs_waits_and_memory_and_changes_nothing():
    logger = CSVLogger("logs", version=0)
    L.seed_everything(7, verbose=False)
    watched = fitted(callbacks=[ZeroMonitor()], logger=logger, log_every_n_steps=2)(zero())
    L.seed_everything(7, verbose=False)
    assert_same(watched, fitted()(ddp()))
    if rank() == 0:
        rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
        assert [row["step"] for row in rows] == ["2", "4", "6"]
        assert all(float(row[f"zero/{name}"]) > 0 for row in rows for name in ("gather_wait_ms", "host_bytes"))


@on_ranks(2)
def test_long_builds_saves_and_loads_show_progress_only_with_the_progress_bar():
    progress.DELAY_SECONDS = 0
    for enabled in (True, False):
        with redirect_stderr(io.StringIO()) as shown, mock.patch.object(progress.tqdm, "update") as update:
            run = trainer(zero(), enable_progress_bar=enabled, limit_train_batches=1)
            for action in (
                partial(run.fit, Regressor(), batches()),
                partial(run.save_checkpoint, "saved.ckpt"),
                partial(run.test, Regressor(), batches(), ckpt_path="saved.ckpt", verbose=False),
            ):
                update.reset_mock()
                action()
                assert any(call.args and call.args[0] > 100 for call in update.mock_calls) == (enabled and rank() == 0)
        for doing in ("Building the model", "Saving saved.ckpt", "Loading weights"):
            assert (doing in shown.getvalue()) == (enabled and rank() == 0)


@on_ranks(2, nodes=2)
def test_the_profiler_shows_named_ranges():
    with torch.profiler.profile() as profile:
        fitted(limit_train_batches=2)(zero())
    assert {f"zero::{name}" for name in ("gather", "reduce", "update")} <= {e.name for e in profile.events()}


@on_ranks(1)
def test_running_out_of_gpu_memory_names_the_next_setting():
    class Hungry(Regressor):
        def training_step(self, batch, index):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(
        torch.OutOfMemoryError, match=r"(?s)CUDA out of.*model state holds.*Try activation_checkpointing"
    ):
        fitted(Hungry)(zero())


@on_ranks(2)
def test_too_little_host_memory_is_an_early_error_with_the_amount():
    module = Regressor(lambda: nn.Linear(1000, 1000, bias=False), lambda net: torch.optim.Adam(net.parameters()))
    with (
        mock.patch.object(host, "available_memory", return_value=10**6 if rank() else 10**12),
        pytest.raises(MemoryError, match=r"needs 16\.0 MB of memory on host .* only 5\.0 MB"),
    ):
        trainer(zero()).fit(module, batches())


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/task", {"job/memory.max": "9000", "job/memory.current": "3000", "job/task/memory.max": "max"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "9000", "memory/job/memory.usage_in_bytes": "3000"}),
    ],
)
def test_a_containers_limits_count(tmp_path, membership, files):
    stat = next(iter(files)).rsplit("/", 1)[0] + "/memory.stat"
    files = {**files, stat: "anon 5\ninactive_file 500", "cpu.max": "100000 100000", "meminfo": "MemAvailable: 64 kB"}
    for name, text in {**files, "self/cgroup": membership + "\n0::/"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    with mock.patch.multiple(host, _PROC=tmp_path, _CGROUPS=tmp_path):
        assert (host.available_memory(), host.usable_cores(1)) == (6500, 1)


LAYERS = ["errors", "torch_internals", "runtime", "sharding", "engine", "optim", "session", "checkpoint", "estimate"]


def test_imports_run_one_way_and_only_adapters_import_lightning():
    package = Path(lightning_zero.__file__).parent
    for level, layer in enumerate(LAYERS):
        files = [*package.glob(f"{layer}.py"), *package.glob(f"{layer}/**/*.py")]
        assert files
        for file, node in ((each, node) for each in files for node in ast.walk(ast.parse(each.read_text()))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, below, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                    assert top not in ("lightning", "pytorch_lightning", "lightning_fabric"), file
                    assert top != "lightning_zero" or below in LAYERS[: level + 1], (file, below)


@on_ranks(1)
def test_torch_operations_stand_in_when_triton_cannot_start():
    from triton.runtime import driver

    failure = mock.PropertyMock(side_effect=RuntimeError("Failed to find C compiler"))
    with mock.patch.object(type(driver), "active", failure), pytest.warns(UserWarning, match="find C compiler"):
        assert CudaDevice(torch.device("cuda", 0)).kernels is reference
