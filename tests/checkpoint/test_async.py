"""A background save holds one step's exact state, and holds up nothing but the next update."""

import os
import threading
import time
import weakref
from unittest import mock

import torch
from checkpoint.saving import (
    At,
    History,
    assert_equal,
    contents,
    each_layout,
    every_step,
    fit,
    listing,
    model,
    same_batch,
)
from ranks import on_ranks, rank
from scenarios import Regressor, mlp, zero
from torch import nn

from lightning_zero.checkpoint import snapshot
from lightning_zero.runtime.arena import allocate_lasting


def delayed(owner, name, wait):
    call = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *arguments: (wait(), call(*arguments))[1])


@each_layout
@on_ranks(2)
def test_training_goes_on_while_the_saved_step_stays_exact(layout):
    def run(later, *callbacks):
        module = model(build=lambda: mlp().append(nn.BatchNorm1d(5)))
        save = At(1, lambda run: run.save_checkpoint(f"{later}.ckpt"))
        fit(zero(checkpoint_layout=layout, async_checkpoint=later), module, max_epochs=2, callbacks=[save, *callbacks])

    def let_the_disk_go_on(_):
        assert not os.path.exists("True.ckpt")
        torch.distributed.barrier()
        disk.set()

    run(False)
    disk = threading.Event()
    with delayed(os, "pwrite", lambda: disk.wait(60)), delayed(snapshot, "copy_into", lambda: time.sleep(0.01)):
        run(True, At(4, let_the_disk_go_on))
    ours, expected = contents("True.ckpt"), contents("False.ckpt")
    assert ours["loops"] == expected["loops"] and ours["lr_schedulers"] == expected["lr_schedulers"]
    assert_equal(dict(ours["state_dict"]), dict(expected["state_dict"]))
    assert_equal(ours["optimizer_states"][0]["state"], expected["optimizer_states"][0]["state"])


@on_ranks(2)
def test_the_best_and_the_last_share_one_copy_and_neither_waits():
    disk = threading.Event()

    class Opening(Regressor):
        def on_train_epoch_end(self):
            assert not os.path.exists("run/last.ckpt")
            torch.distributed.barrier()
            disk.set()

    counting = mock.patch.object(snapshot, "copy_into", wraps=snapshot.copy_into)
    with delayed(os, "pwrite", lambda: disk.wait(60)), counting as copies:
        fit(zero(async_checkpoint=True), model(Opening), same_batch(1), callbacks=[every_step("run")])
    assert listing("run") == ["epoch=0-step=1.ckpt", "last.ckpt"]
    assert copies.call_count == 3 * len(list(mlp().parameters()))


@on_ranks(2)
def test_later_saves_reuse_the_copy_once_it_is_written_and_fit_frees_it():
    history, buffers = History(), []

    def allocate(*arguments):
        buffers.append(weakref.ref(buffer := allocate_lasting(*arguments)))
        return buffer

    callback = every_step("run", filename="{step}", monitor="step", save_top_k=3, save_last=False)
    with delayed(os, "pwrite", lambda: time.sleep(0.005)), mock.patch.object(snapshot, "allocate_lasting", allocate):
        fit(zero(async_checkpoint=True), module := model(), same_batch(3), callbacks=[history, callback])
    assert len(buffers) == 3 * len(list(module.parameters())) and all(each() is None for each in buffers)
    for step in (1, 2, 3):
        assert_equal(dict(contents(f"run/step={step}.ckpt")["state_dict"]), dict(history.weights[step]))


@on_ranks(2)
def test_an_edit_on_rank_zero_alone_waits_for_every_ranks_copy():
    def save_and_edit(run):
        run.save_checkpoint("a.ckpt")
        if rank() == 0:
            run.lightning_module.net[-1].weight.data.fill_(7)

    history = History()
    with delayed(snapshot, "copy_into", lambda: time.sleep(0.03 * rank())):
        fit(zero(async_checkpoint=True), data=same_batch(1), callbacks=[history, At(1, save_and_edit)])
    assert_equal(dict(contents("a.ckpt")["state_dict"]), dict(history.weights[1]))


@on_ranks(2)
def test_a_name_that_is_still_being_written_is_not_used_again():
    history = History()
    callback = every_step("run", filename="same", monitor="step", save_top_k=3, save_last=False)
    with delayed(os, "fsync", lambda: time.sleep(0.1 * (rank() == 0))):
        fit(zero(async_checkpoint=True), data=same_batch(3), callbacks=[history, callback])
    for step, name in enumerate(["same", "same-v1", "same-v2"], start=1):
        assert_equal(dict(contents(f"run/{name}.ckpt")["state_dict"]), dict(history.weights[step]))
