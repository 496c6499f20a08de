"""What is saved is what was trained, and it comes back on any number of ranks."""

import copy
import os
import shutil
import zipfile
from functools import partial

import lightning as L
import pytest
import torch
from checkpoint.saving import (
    GOLDEN,
    LAYOUTS,
    MODES,
    At,
    History,
    assert_equal,
    contents,
    each_layout,
    every_step,
    fit,
    model,
    name_of,
    own_disk,
    same_batch,
    saved,
    weights,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from ranks import launch, on_ranks, rank
from scenarios import Regressor, assert_same, batches, ddp, mlp, trainer, zero
from torch import nn

from lightning_zero import consolidate, full_state_dict
from lightning_zero.checkpoint import CheckpointError


@on_ranks(2)
def test_resuming_equals_never_stopping():
    straight = weights(fit(zero(), max_epochs=2))
    for mode in MODES:
        fit(zero(**mode), callbacks=[ModelCheckpoint(name_of(mode), save_last=True)])
        callbacks = [ModelCheckpoint(name_of(mode), save_last=True)]
        assert_equal(weights(fit(zero(**mode), ckpt_path="last", max_epochs=2, callbacks=callbacks)), straight)


@on_ranks(2)
def test_resuming_in_mid_epoch():
    straight = weights(fit(zero(), data=same_batch(6)))
    for layout in LAYOUTS:
        fit(zero(checkpoint_layout=layout), data=same_batch(6), callbacks=[At(2, lambda run: run.save_checkpoint("a"))])
        history = History()
        assert_equal(weights(fit(zero(), data=same_batch(6), ckpt_path="a", callbacks=[history])), straight)
        assert list(history.weights) == [3, 4, 5, 6]


@on_ranks(2)
def test_a_file_has_what_ddp_saves():
    saved("zero.ckpt")
    fit(ddp()).save_checkpoint("ddp.ckpt")
    theirs = torch.load("ddp.ckpt")
    assert zipfile.ZipFile("zero.ckpt").testzip() is None
    for ours in (torch.load("zero.ckpt"), torch.load("zero.ckpt", mmap=True)):
        assert list(ours) == list(theirs)
        assert ours["loops"] == theirs["loops"] and ours["lr_schedulers"] == theirs["lr_schedulers"]
        assert ours["optimizer_states"][0]["param_groups"] == theirs["optimizer_states"][0]["param_groups"]
        assert ours["state_dict"]._metadata == theirs["state_dict"]._metadata
        assert_same(ours["state_dict"], theirs["state_dict"])
        assert_same(ours["optimizer_states"][0]["state"], theirs["optimizer_states"][0]["state"])


def test_checkpoints_move_between_world_sizes_and_ddp(tmp_path):
    def write():
        saved("file.ckpt")
        saved("sharded.ckpt", "sharded")
        fit(ddp()).save_checkpoint("ddp.ckpt")

    def resume():
        expected = weights(fit(ddp(), ckpt_path="ddp.ckpt", max_epochs=2))
        assert_same(weights(fit(ddp(), ckpt_path="file.ckpt", max_epochs=2)), expected)
        for path in ("file.ckpt", "sharded.ckpt", "ddp.ckpt"):
            assert_same(weights(fit(zero(), ckpt_path=path, max_epochs=2)), expected)

    launch(write, 2, folder=tmp_path)
    for ranks in (1, 3):
        launch(resume, ranks, folder=tmp_path)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 5))
        self.net[3].weight = self.net[2].weight
        self.scalar, self.empty = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.empty(0, 3))
        self.image = nn.Parameter(torch.randn(2, 3, 5, 7).to(memory_format=torch.channels_last))
        self.frozen = nn.Parameter(torch.randn(37).bfloat16(), requires_grad=False)
        self.odd = nn.ParameterList(torch.randn(size) for size in (1, 2, 17, 23, 49, 1_100_003))

    def forward(self, x):
        return self.net(x) * self.scalar + self.image[0, 0, :, 0] + sum(each.mean() for each in self.odd)


@on_ranks(3)
def test_consolidated_weights_are_the_trained_ones_when_sizes_do_not_divide():
    for layout in LAYOUTS:
        run = saved(f"{layout}.ckpt", layout, module=model(build=Awkward), limit_train_batches=1)
        live = weights(run)
        if rank() == 0:
            consolidate(f"{layout}.ckpt", "whole.ckpt")
            whole = torch.load("whole.ckpt")["state_dict"]
            assert_equal(dict(whole), dict(live))
            assert whole["net.net.2.weight"].data_ptr() == whole["net.net.3.weight"].data_ptr()
        # Its parameters are in the usual memory order, so they cannot take the stored slices as they are.
        fresh = Regressor(lambda: Awkward().to(memory_format=torch.contiguous_format))
        trainer(zero()).validate(fresh, batches(rows=6), ckpt_path=f"{layout}.ckpt", verbose=False)
        assert_equal(dict(full_state_dict(fresh)), dict(contents(f"{layout}.ckpt")["state_dict"]))


def test_load_from_checkpoint_works_on_each_node_that_has_its_own_disk(tmp_path):
    def train():
        own_disk(rank() // 2)
        return weights(saved("saved.ckpt"))

    live = launch(train, 4, nodes=2, folder=tmp_path)[0]
    for node in ("node0", "node1"):
        assert os.listdir(tmp_path / node) == ["saved.ckpt"]
        assert_equal(dict(Regressor.load_from_checkpoint(tmp_path / node / "saved.ckpt").state_dict()), dict(live))


@each_layout
@on_ranks(2)
def test_best_last_and_a_path_work_in_every_trainer_call(layout):
    class Worsening(Regressor):
        def validation_step(self, batch, index):
            self.log("epoch_number", float(self.current_epoch))

    history, module = History(), model(Worsening)
    callbacks = [ModelCheckpoint("top", monitor="epoch_number"), ModelCheckpoint("end", save_last=True), history]
    run = trainer(zero(checkpoint_layout=layout, async_checkpoint=True), max_epochs=3, callbacks=callbacks)
    run.fit(module, batches(rows=8), batches(rows=8))
    run.save_checkpoint("weights.ckpt", weights_only=True)
    assert "optimizer_states" not in contents("weights.ckpt")
    for call in (partial(run.validate, verbose=False), partial(run.test, verbose=False), run.predict):
        for path, step in (("last", 3), ("best", 1), ("weights.ckpt", 3), ("best", 1)):
            call(module, batches(rows=8), ckpt_path=path)
            assert_equal(full_state_dict(module), history.weights[step])


@on_ranks(2)
def test_layers_made_in_the_constructor_and_every_stage_resume():
    def prebuilt():
        module = model()
        module.net = mlp()
        return module

    saved("a.ckpt", "sharded")
    for options in ({"stage": 1, "offload": False}, {"stage": 2, "offload": "optimizer"}, {"offload": False}):
        straight = weights(fit(zero(**options), max_epochs=2))
        assert_same(weights(fit(zero(**options), prebuilt(), ckpt_path="a.ckpt", max_epochs=2)), straight)


@each_layout
@on_ranks(2)
def test_hooks_may_add_drop_rename_and_edit(layout):
    class Adapter(Regressor):
        def on_save_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            checkpoint["state_dict"] = {f"lora.{name}": each for name, each in state.items() if "net.0" not in name}
            checkpoint["row"], checkpoint["doubled"] = state["net.0.weight"][1], state["net.0.bias"] * 2
            checkpoint["random"] = torch.get_rng_state()

        def on_load_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"] = {name[5:]: each for name, each in checkpoint["state_dict"].items()}
            torch.set_rng_state(checkpoint["random"])
            state["net.3.weight"].mul_(2)
            state["net.0.bias"] = checkpoint["doubled"] / 2
            self.held = torch.zeros(29)
            self.held.data = state["net.1.bias"]
            self.seen = checkpoint["row"], copy.deepcopy(state["net.5.weight"]), state["net.5.bias"].numpy()

    live = weights(saved("a.ckpt", layout, module=model(Adapter)))
    module = model(Adapter)
    module.strict_loading = False
    trainer(zero()).validate(module, batches(rows=8), ckpt_path="a.ckpt", verbose=False)
    untouched = model()
    untouched.configure_model()
    changed = {"net.0.weight": untouched.net[0].weight.detach(), "net.3.weight": live["net.3.weight"] * 2}
    assert_equal(dict(full_state_dict(module)), {**live, **changed})
    assert torch.equal(module.held, live["net.1.bias"])
    assert_equal(module.seen, (live["net.0.weight"][1], live["net.5.weight"], live["net.5.bias"].numpy()))


@on_ranks(2)
def test_callback_state_may_hold_parameters():
    class Keeper(L.Callback):
        def on_train_end(self, run, module):
            self.kept = {"bias": module.net[0].bias.detach()}

        def state_dict(self):
            return self.kept

        def load_state_dict(self, state):
            self.kept = state

    live, keeper = weights(saved("a.ckpt", "sharded", callbacks=[Keeper()])), Keeper()
    trainer(zero(), callbacks=[keeper]).validate(model(), batches(rows=8), ckpt_path="a.ckpt", verbose=False)
    assert type(keeper.kept["bias"]) is torch.Tensor
    assert_equal(keeper.kept, {"bias": live["net.0.bias"]})


@on_ranks(2)
def test_another_model_or_no_checkpoint_is_refused_by_name():
    def turned():
        net = mlp()
        net[3] = nn.Linear(19, 29)
        return net

    run = saved("a.ckpt", "sharded")
    if rank() == 0:
        torch.save({"weight": torch.ones(2)}, "bare.pt")
        shutil.copy(__file__, "text.ckpt")
    run.strategy.barrier()
    with pytest.raises(CheckpointError, match=r"(?s)a\.ckpt.*net\.3\.weight.*\[19, 29\].*\[29, 19\]"):
        fit(zero(), model(build=turned), ckpt_path="a.ckpt")
    with pytest.raises(CheckpointError, match=r'(?s)a\.ckpt.*Missing key.*"net\.6\.weight"'):
        fit(zero(), model(build=lambda: mlp().append(nn.Linear(5, 5))), ckpt_path="a.ckpt")
    with pytest.raises(CheckpointError, match=r"a\.ckpt has groups of \[3, 5\] parameters, and this one has \[8\]"):
        fit(zero(), Regressor(), ckpt_path="a.ckpt")
    with pytest.raises(FileNotFoundError, match=r"gone\.ckpt does not exist"):
        fit(zero(), ckpt_path="gone.ckpt")
    with pytest.raises(CheckpointError, match=r"bare\.pt is not a Lightning checkpoint"):
        fit(zero(), ckpt_path="bare.pt")
    with pytest.raises(CheckpointError, match=r"text\.ckpt is damaged or is not a checkpoint"):
        fit(zero(), ckpt_path="text.ckpt")


@on_ranks(1)
def test_pickled_objects_need_weights_only_false():
    class Custom(Regressor):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["settings"] = range(3)

    saved("a.ckpt", "sharded", module=model(Custom))
    with pytest.raises(CheckpointError, match=r"a\.ckpt.*weights_only=False"):
        fit(zero(), ckpt_path="a.ckpt")
    run = trainer(zero(), max_epochs=2)
    run.fit(model(), batches(rows=16), ckpt_path="a.ckpt", weights_only=False)
    assert_equal(weights(run), weights(fit(zero(), max_epochs=2)))
    consolidate("a.ckpt", "whole.ckpt")
    assert torch.load("whole.ckpt", weights_only=False)["settings"] == range(3)


@on_ranks(1)
def test_plugins_and_options_that_cannot_be_honoured_are_refused():
    class Encrypting(TorchCheckpointIO):
        pass

    with pytest.raises(ValueError, match="plugin Encrypting"):
        fit(zero(), plugins=[Encrypting()])
    with pytest.raises(ValueError, match=r"plugin AsyncCheckpointIO.*async_checkpoint=True"):
        fit(zero(), plugins=[AsyncCheckpointIO()])
    with pytest.raises(TypeError, match="storage_options"):
        fit(zero(), plugins=[TorchCheckpointIO()]).save_checkpoint("a.ckpt", storage_options={"key": 1})
    with pytest.raises(ValueError, match='"file" or "sharded"'):
        zero(checkpoint_layout="folder")


@on_ranks(2)
def test_checkpoints_of_format_version_1_resume():
    expected = torch.load(GOLDEN / "weights.pt")
    for layout in LAYOUTS:
        history, module = History(), model(build=partial(nn.Linear, 7, 5))
        trainer(zero()).validate(module, batches(rows=8), ckpt_path=GOLDEN / f"{layout}.ckpt", verbose=False)
        assert_equal(dict(full_state_dict(module)), expected)
        callbacks = [history, every_step("new")]
        fit(zero(), module, ckpt_path=GOLDEN / f"{layout}.ckpt", max_epochs=2, callbacks=callbacks)
        assert list(history.weights) == [3, 4]
