"""What the checkpoint tests share."""

import os
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from ranks import rank
from scenarios import Regressor, adamw, batches, trainer, zero
from torch.utils.data import DataLoader, TensorDataset

from lightning_zero import full_state_dict
from lightning_zero.checkpoint import read_checkpoint
from lightning_zero.checkpoint.stored_tensor import loaded

GOLDEN = Path(__file__).parent / "golden"
LAYOUTS = ("file", "sharded")
MODES = [{"checkpoint_layout": layout, "async_checkpoint": later} for layout in LAYOUTS for later in (False, True)]
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def name_of(mode):
    return mode["checkpoint_layout"] + "-async" * mode["async_checkpoint"]


def model(kind=Regressor, **arguments):
    L.seed_everything(7, verbose=False)
    return kind(optimize=adamw, **arguments)


def same_batch(steps=12):
    """Every batch is the same, so a run that resumes in mid-epoch must end where an unbroken one does."""
    x, y = batches().dataset[:1]
    return DataLoader(TensorDataset(x.repeat(2 * steps, 1), y.repeat(2 * steps, 1)), batch_size=1)


def fit(strategy, module=None, data=None, ckpt_path=None, **arguments):
    run = trainer(strategy, **arguments)
    run.fit(module or model(), data or batches(rows=16), ckpt_path=ckpt_path)
    return run


def weights(run):
    return full_state_dict(run.lightning_module)


def saved(path, layout="file", **arguments):
    run = fit(zero(checkpoint_layout=layout), **arguments)
    run.save_checkpoint(path)
    return run


def contents(path):
    return loaded(read_checkpoint(path))


def assert_equal(actual, expected):
    assert expected, "there is nothing to compare"
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def every_step(folder, **arguments):
    callback = ModelCheckpoint(folder, **{"every_n_train_steps": 1, "save_last": True, **arguments})
    callback.dirpath = folder  # left relative, it names another folder on each pretended node
    return callback


def own_disk(node=None):
    """Nodes are told apart by their working directories."""
    folder = f"node{rank() if node is None else node}"
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)


def listing(folder="."):
    return sorted(os.listdir(folder))


class At(L.Callback):
    """Calls `action(trainer)` in `hook` once `step` steps are done."""

    def __init__(self, step, action, hook="on_train_batch_end"):
        setattr(self, hook, lambda run, *_: action(run) if run.global_step == step else None)


class History(L.Callback):
    """Records the step that training began at, and the weights after each step."""

    def __init__(self):
        self.first_step, self.weights = None, {}

    def on_train_start(self, run, module):
        self.first_step = run.global_step

    def on_train_batch_end(self, run, module, *_):
        self.weights[run.global_step] = full_state_dict(module)
