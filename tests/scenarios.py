"""Small models whose sizes divide evenly by no world size, and the comparison with DDP."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import DDPStrategy
from ranks import PLACE
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_zero import ZeroStrategy, full_state_dict
from lightning_zero.engine import engine
from lightning_zero.runtime.device import Device


def ddp():
    return DDPStrategy(find_unused_parameters=True)


def zero(**options):
    return ZeroStrategy(**{"stage": 3, "offload": True, **options})


def trainer(strategy, **arguments):
    """A quiet Trainer over the ranks that `ranks.launch` started."""
    devices = PLACE["LOCAL_WORLD_SIZE"]
    defaults = {
        "accelerator": "cpu",
        "devices": devices,
        "num_nodes": PLACE["WORLD_SIZE"] // devices,
        "max_epochs": 1,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any(isinstance(each, Checkpoint) for each in arguments.get("callbacks", ())),
    }
    return L.Trainer(strategy=strategy, **{**defaults, **arguments})


def batches(rows=48, size=4):
    generator = torch.Generator().manual_seed(1)
    data = TensorDataset(torch.randn(rows, 7, generator=generator), torch.randn(rows, 5, generator=generator))
    return DataLoader(data, batch_size=size)


def mlp():
    return nn.Sequential(nn.Linear(7, 29), nn.LayerNorm(29), nn.Tanh(), nn.Linear(29, 19), nn.Tanh(), nn.Linear(19, 5))


def sgd(net):
    # Adam would hide a gradient that is off by a constant factor.
    return torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)


def adamw(net):
    matrices, vectors = ([p for p in net.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Regressor(L.LightningModule):
    def __init__(self, build=mlp, optimize=sgd):
        super().__init__()
        self.build, self.optimize, self.net = build, optimize, None

    def configure_model(self):
        if self.net is None:
            self.net = self.build()

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return F.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, index):
        self.log("loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch, index):
        return self(batch[0])

    def configure_optimizers(self):
        return self.optimize(self.net)


def fitted(make=Regressor, **arguments):
    """A script for `same_as_ddp`: fits `make()` and returns its weights."""

    def script(strategy):
        module = make()
        trainer(strategy, **arguments).fit(module, batches())
        return full_state_dict(module)

    return script


def assert_same(actual, expected, tolerance=2e-5):
    assert expected, "there is nothing to compare"
    torch.testing.assert_close(dict(actual), dict(expected), atol=tolerance, rtol=tolerance)


def same_as_ddp(script, tolerance=2e-5, seed=7, **options):
    """Runs `script(strategy)`, which returns a dict of tensors, under DDP and under `zero(**options)`."""
    results = []
    for strategy in (ddp(), zero(**options)):
        L.seed_everything(seed, verbose=False)
        results.append(script(strategy))
    assert_same(results[1], results[0], tolerance)


def use_small_units(numel=300, held=1):
    """Tiny models otherwise fit one unit, and nothing is ever prefetched or evicted."""
    Device.unit_numel = Device.alone_numel = numel
    engine.HELD_UNITS = held


def check_all(cases, **options):
    """Runs `same_as_ddp` on each named script in one launch, and says which one fails."""
    for name, script in cases.items():
        try:
            same_as_ddp(script, **options)
        except BaseException as error:
            error.add_note(f"in the case {name!r} with {options}")
            raise
