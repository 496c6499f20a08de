"""Fabric's calls, against its own DDP."""

import copy
import gc
import inspect
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.accelerators import CPUAccelerator
from ranks import on_ranks, rank
from scenarios import Regressor, assert_same, batches, mlp, sgd, use_small_units
from simulated.device import SimulatedAccelerator
from simulated.runs import Run, assert_no_race, begin
from torch import nn

import lightning_zero
from lightning_zero import full_state_dict
from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.fabric import ZeroStrategy
from lightning_zero.sharding.tensor import ShardedTensor


class SimulatedFabricAccelerator(CPUAccelerator):
    setup_device = SimulatedAccelerator.setup_device
    get_parallel_devices = staticmethod(SimulatedAccelerator.get_parallel_devices)


def launched(strategy, kind=Fabric, accelerator="cpu"):
    fabric = kind(strategy=strategy, accelerator=accelerator, devices=2)
    fabric.launch()
    fabric.seed_everything(7, verbose=False)
    return fabric


def prepare(fabric):
    with fabric.init_module():
        first = mlp()
    second = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 5))
    first, adam = fabric.setup(first, torch.optim.AdamW(first.parameters(), lr=0.01, eps=1e-3))
    second = fabric.setup_module(second)
    return {"first": first, "second": second, "adam": adam, "sgd": fabric.setup_optimizers(sgd(second)), "epochs": 0}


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
def test_offload_inside_init_module_where_new_tensors_land_on_the_device():
    begin(Run())
    results = []
    for strategy, accelerator in (("ddp", "cpu"), (ZeroStrategy(offload=True), SimulatedFabricAccelerator())):
        fabric, model = launched(strategy, accelerator=accelerator), mlp()
        data = list(fabric.setup_dataloaders(batches(16)))
        with fabric.init_module():
            model, optimizer = fabric.setup(model, sgd(model))
            for x, y in data:
                fabric.backward(F.mse_loss(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
                fabric.save("saved.ckpt", {"model": model, "optimizer": optimizer})
                fabric.load("saved.ckpt", {"model": model, "optimizer": optimizer})
            results.append(full_state_dict(model))
    assert_no_race("Fabric")
    assert_same(*results)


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


@on_ranks(2)
def test_a_background_save_holds_its_moment_and_a_failed_one_is_raised_by_what_follows():
    fabric = launched(ZeroStrategy(async_checkpoint=True))
    state = prepare(fabric)
    train(fabric, state)
    fabric.save("background.ckpt", state)
    expected = train(fabric, state)
    fabric.load("background.ckpt", state)
    assert_same(train(fabric, state), expected, 0)
    Path("file").touch()
    for follow in (
        lambda: fabric.save("next.ckpt", state),
        lambda: fabric.load("background.ckpt"),
        fabric.strategy.finish_saving,
    ):
        fabric.save("file/lost.ckpt", state)
        with pytest.raises((CheckpointError, OSError), match="file"):
            follow()


def train_a_gan(fabric):
    """The critic's gradient penalty needs `autograd.grad`, and the generator calls `backward` itself."""
    with fabric.init_module():
        generator, critic = mlp(), nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 1))
    (generator, generator_sgd), (critic, critic_sgd) = (fabric.setup(each, sgd(each)) for each in (generator, critic))
    for noise, real in fabric.setup_dataloaders(batches(24)):
        fake = generator(noise)
        scores = critic(both := torch.cat([real, fake.detach()]).requires_grad_())
        (slope,) = torch.autograd.grad(scores.sum(), both, create_graph=True)
        critic_sgd.zero_grad()
        fabric.backward(scores[len(real) :].mean() - scores[: len(real)].mean() + slope.square().mean())
        critic_sgd.step()
        generator_sgd.zero_grad()
        (-critic(fake).mean()).backward()
        generator_sgd.step()
    return full_state_dict(nn.ModuleList([generator.module, critic.module]))


@on_ranks(2)
def test_a_gan_with_a_gradient_penalty_under_both_import_names():
    import lightning_fabric

    from lightning_zero.lightning_fabric import ZeroStrategy as Other

    use_small_units()
    expected = train_a_gan(launched("ddp"))
    assert_same(train_a_gan(launched(ZeroStrategy(offload=True))), expected)
    assert_same(train_a_gan(launched(Other(stage=1), lightning_fabric.Fabric)), expected)
    with pytest.raises(ValueError, match=r"lightning_zero\.lightning_fabric\.ZeroStrategy"):
        lightning_fabric.Fabric(strategy=ZeroStrategy())


@on_ranks(2)
def test_empty_init_copies_and_discarded_models():
    fabric = launched(ZeroStrategy())
    module, expected = Regressor(), mlp().state_dict()
    fabric.seed_everything(7, verbose=False)
    with fabric.init_module(empty_init=True):
        module.configure_model()
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    assert_same(copy.deepcopy(model.module).net.state_dict(), expected, 0)
    with pytest.raises(TypeError, match=r"deepcopy\(model\.module\)"):
        copy.deepcopy(model)

    layers = mlp()
    model, optimizer = fabric.setup(layers, sgd(layers))
    references = weakref.ref(layers), weakref.ref(optimizer.optimizer)
    kept = model if rank() == 0 else None
    del layers, model, optimizer
    for is_held in (True, False):
        gc.collect()
        fabric.setup(mlp())
        gc.collect()
        assert [each() is not None for each in references] == [is_held] * 2
        if kept is not None:
            assert kept(torch.ones(7)).shape == (5,)
        kept = None


def test_it_takes_the_arguments_of_the_trainers_strategy():
    trainers = str(inspect.signature(lightning_zero.ZeroStrategy))
    assert str(inspect.signature(ZeroStrategy)) == trainers.replace("precision_plugin", "precision")
    assert ZeroStrategy.from_deepspeed(stage=3, precision=None).options.master_weights
