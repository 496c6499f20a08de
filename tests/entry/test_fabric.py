"""Fabric's calls, against its own DDP."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from ranks import on_ranks, rank
from scenarios import assert_same, batches, mlp, use_small_units
from torch import nn

from lightning_zero import full_state_dict
from lightning_zero.fabric import ZeroStrategy
from lightning_zero.sharding.tensor import ShardedTensor


def launched(strategy):
    fabric = Fabric(strategy=strategy, accelerator="cpu", devices=2)
    fabric.launch()
    fabric.seed_everything(7, verbose=False)
    return fabric


def prepare(fabric):
    with fabric.init_module():
        first = mlp()
    second = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 5))
    first, adam = fabric.setup(first, torch.optim.AdamW(first.parameters(), lr=0.01, eps=1e-3))
    second = fabric.setup_module(second)
    sgd = fabric.setup_optimizers(torch.optim.SGD(second.parameters(), lr=0.1, momentum=0.9))
    return {"first": first, "second": second, "adam": adam, "sgd": sgd, "epochs": 0}


def train(fabric, state):
    for index, (x, y) in enumerate(fabric.setup_dataloaders(batches())):
        waits = index % 2 == 0
        with fabric.no_backward_sync(state["first"], waits), fabric.no_backward_sync(state["second"], waits):
            fabric.backward(F.mse_loss(state["second"](state["first"](x)), y))
        if not waits:
            fabric.clip_gradients(state["first"], state["adam"], max_norm=0.2)
            fabric.clip_gradients(state["second"], state["sgd"], clip_val=0.05)
            for optimizer in (state["adam"], state["sgd"]):
                optimizer.step()
                optimizer.zero_grad()
    state["epochs"] += 1
    return {f"{name}.{key}": each for name in ("first", "second") for key, each in full_state_dict(state[name]).items()}


@on_ranks(2)
def test_several_models_and_optimizers_even_inside_init_module():
    use_small_units()
    fabric = launched("ddp")
    expected = train(fabric, prepare(fabric))
    for stage, inside in ((3, True), (3, False), (1, False)):
        fabric = launched(ZeroStrategy(stage=stage, offload=True))
        with fabric.init_module() if inside else nullcontext():
            state = prepare(fabric)
            assert all(isinstance(p, ShardedTensor) for name in ("first", "second") for p in state[name].parameters())
            assert_same(train(fabric, state), expected)


@on_ranks(2)
def test_save_load_and_load_raw():
    for layout in ("file", "sharded"):
        fabric = launched(ZeroStrategy(checkpoint_layout=layout))
        state = prepare(fabric)
        train(fabric, state)
        fabric.save(f"{layout}.ckpt", {**state, "note": torch.arange(3)})
        expected = train(fabric, state)
        for strategy in [ZeroStrategy(stage=2)] + ["ddp"] * (layout == "file"):
            fabric = launched(strategy)
            state = prepare(fabric)
            assert fabric.load(f"{layout}.ckpt", state)["note"].tolist() == [0, 1, 2] and state["epochs"] == 1
            assert_same(train(fabric, state), expected)
    fabric, plain = launched(ZeroStrategy()), mlp().state_dict()
    model = prepare(fabric)["first"]
    if rank() == 0:
        torch.save(plain, "raw.pt")
    fabric.barrier()
    fabric.load_raw("raw.pt", model)
    assert_same(full_state_dict(model), plain, 0)
