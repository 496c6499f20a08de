"""Names, links, pruning, nodes with their own disks, and finding "last"."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from checkpoint.saving import (
    LAYOUTS,
    MODES,
    History,
    assert_equal,
    contents,
    each_layout,
    every_step,
    fit,
    listing,
    model,
    name_of,
    own_disk,
    same_batch,
    saved,
    weights,
)
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from ranks import on_ranks, rank
from scenarios import Regressor, batches, trainer, zero

from lightning_zero.checkpoint import CheckpointError, file_layout


class Scored(Regressor):
    """The ranks disagree on which step was the best."""

    def training_step(self, batch, index):
        self.log("score", ([5.0, 3.0, 4.0, 1.0], [8.5, 9.5, 7.5, 6.5])[rank()][self.global_step])
        return super().training_step(batch, index)


def on_rank(which, action):
    torch.distributed.barrier()
    if rank() == which:
        action()
    torch.distributed.barrier()


def resumed_step(folder, strategy=None, **options):
    history = History()
    callbacks = [every_step(folder, every_n_train_steps=99, **options), history]
    fit(strategy or zero(), data=same_batch(5), ckpt_path="last", callbacks=callbacks, limit_val_batches=0)
    return history.first_step


@on_ranks(2)
def test_top_k_and_last_with_a_per_rank_metric_and_awkward_names():
    for mode in MODES:
        for last in (True, "link"):
            folder, history = f"my runs/данные [{name_of(mode)} {last}]", History()
            callback = every_step(folder, filename="é {score}", monitor="score", save_top_k=2, save_last=last)
            run = fit(zero(**mode), model(Scored), same_batch(4), callbacks=[history, callback])
            assert listing(folder) == ["last.ckpt", "é score=1.0.ckpt", "é score=3.0.ckpt"]
            assert os.path.islink(f"{folder}/last.ckpt") == (last == "link")
            for name, step in (("last", 4), ("é score=3.0", 2)):
                assert_equal(dict(contents(f"{folder}/{name}.ckpt")["state_dict"]), dict(history.weights[step]))
            if mode["checkpoint_layout"] == "sharded":
                assert len(listing(f"{folder}/last.ckpt")) == 3
            run.validate(dataloaders=batches(rows=8), ckpt_path="best", verbose=False)
            assert_equal(weights(run), history.weights[4])


@on_ranks(2)
def test_a_save_replaces_a_link_or_the_other_layout_but_no_other_folder():
    for layout in LAYOUTS:
        saved("old.ckpt", layout)
        on_rank(0, lambda: (Path("link.ckpt").unlink(missing_ok=True), os.symlink("old.ckpt", "link.ckpt")))
        run = saved("link.ckpt", layout, max_epochs=2)
        assert not os.path.islink("link.ckpt") and os.path.isdir("old.ckpt") == (layout == "sharded")
        assert [contents(name)["global_step"] for name in ("old.ckpt", "link.ckpt")] == [2, 4]
        on_rank(0, lambda: (os.makedirs("notes", exist_ok=True), Path("notes/mine.txt").touch()))
        with pytest.raises(CheckpointError, match="notes is a folder that is not a checkpoint"):
            run.save_checkpoint("notes")
    saved("old.ckpt")
    assert listing() == ["link.ckpt", "notes", "old.ckpt"] and listing("notes") == ["mine.txt"]
    assert torch.load("old.ckpt")["global_step"] == 2


@on_ranks(2, nodes=2)
def test_nodes_that_share_no_disk_save_prune_and_resume():
    own_disk()
    for later in (False, True):
        folder = f"run-{later}"
        callback = every_step(folder, filename="{score}", monitor="score", save_top_k=2, save_last="link")
        fit(zero(async_checkpoint=later), model(Scored), same_batch(4), callbacks=[callback])
        assert listing(folder) == ["last.ckpt"] * (rank() == 0) + ["score=1.0.ckpt", "score=3.0.ckpt"]
        resumed = fit(zero(), data=same_batch(4), ckpt_path=f"{folder}/last.ckpt", max_epochs=2)
        assert_equal(weights(resumed), weights(fit(zero(), data=same_batch(4), max_epochs=2)))
        assert resumed_step(folder, save_last="link") == 4


@on_ranks(2, nodes=2)
def test_hosts_that_share_a_disk_write_one_file_through_one_of_them():
    with mock.patch.object(file_layout, "kernel_id", rank), mock.patch("os.pwrite", wraps=os.pwrite) as pwrite:
        run = saved("a.ckpt")
    assert pwrite.called == (rank() == 0) and listing() == ["a.ckpt"]
    assert_equal(dict(torch.load("a.ckpt")["state_dict"]), dict(weights(run)))


@on_ranks(2, nodes=2)
def test_the_sharded_layout_refuses_separate_disks_before_training():
    own_disk()
    history = History()
    with pytest.raises(CheckpointError, match='checkpoint_layout="file"'):
        fit(zero(checkpoint_layout="sharded"), callbacks=[history, every_step("run")])
    assert not history.weights
    with pytest.raises(CheckpointError, match='checkpoint_layout="file"'):
        saved("run/a.ckpt", "sharded")
    assert not list(Path().glob("run/*"))


@on_ranks(2, nodes=2)
def test_last_is_the_newest_copy_on_any_node():
    own_disk()
    fit(zero(), data=same_batch(1), callbacks=[every_step("old", save_top_k=0)])
    fit(zero(), data=same_batch(3), callbacks=[every_step("new", save_top_k=0)])
    for node in (0, 1):
        shutil.copytree("new", older := f"older-{node}")
        on_rank(node, lambda: shutil.copy("old/last.ckpt", older))
        with pytest.raises(CheckpointError, match=r"last\.ckpt is another checkpoint for ranks \[1\]"):
            fit(zero(), ckpt_path=f"{older}/last.ckpt")
        assert resumed_step(older) == 3

        shutil.copytree("new", gone := f"gone-{node}")
        on_rank(node, lambda: shutil.rmtree(gone))
        with pytest.raises(CheckpointError, match=rf"on rank {node}: Checkpoint not found: .*last\.ckpt"):
            fit(zero(), ckpt_path=f"{gone}/last.ckpt")
        assert resumed_step(gone) == 3
        assert contents(f"{gone}/last.ckpt")["global_step"] == 3 and not list(Path(gone).glob(".*"))


@each_layout
@on_ranks(2)
def test_last_survives_a_broken_or_missing_link(layout):
    assert resumed_step("empty", save_last=False) == 0
    fit(zero(checkpoint_layout=layout), data=same_batch(3), callbacks=[every_step("run", save_last="link")])
    on_rank(0, lambda: (shutil.copytree("run", "unlinked", symlinks=True), os.remove("unlinked/last.ckpt")))
    on_rank(0, lambda: (os.remove("run/last.ckpt"), os.symlink("pruned.ckpt", "run/last.ckpt")))
    on_rank(0, lambda: (os.mkdir("lost"), os.symlink("pruned.ckpt", "lost/last.ckpt")))
    assert resumed_step("run", save_last="link") == resumed_step("unlinked", save_last="link") == 3
    with pytest.raises(CheckpointError, match=r"last\.ckpt is a link to .*pruned\.ckpt, which is gone"):
        resumed_step("lost", save_last="link")


@on_ranks(2)
def test_a_damaged_last_is_named_and_never_skipped():
    fit(zero(), callbacks=[every_step("run")])
    on_rank(0, lambda: os.truncate("run/last.ckpt", 1000))
    with pytest.raises(CheckpointError, match=r"last\.ckpt is truncated"):
        resumed_step("run")


@on_ranks(2)
def test_the_checkpoint_of_an_exception_is_resumed_unasked():
    saved("run/on_exception.ckpt", "sharded")
    history = History()
    trainer(zero(), max_epochs=2, callbacks=[OnExceptionCheckpoint("run"), history]).fit(model(), batches(rows=16))
    assert history.first_step == 2
