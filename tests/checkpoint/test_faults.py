"""Failed writes, damaged files, exceptions and signals, on real ranks."""

import errno
import gc
import os
import resource
import shutil
import signal
import threading
import time
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
import torch
from checkpoint.saving import (
    LAYOUTS,
    MODES,
    At,
    History,
    assert_equal,
    contents,
    each_layout,
    every_step,
    fit,
    listing,
    model,
    name_of,
    same_batch,
    saved,
    weights,
)
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from ranks import launch, on_ranks, rank, start
from scenarios import Regressor, zero
from torch import nn

from lightning_zero.checkpoint import CheckpointError, open_checkpoint
from lightning_zero.checkpoint.saver import current_saver
from lightning_zero.checkpoint.team import Team
from lightning_zero.errors import RankLost
from lightning_zero.runtime import agreement


@on_ranks(2)
def test_a_failed_write_on_one_rank_raises_on_all_and_keeps_the_old_checkpoint():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    for mode in MODES:
        for failing, steps in ((0, 5), (1, 3)):

            def fill_disk(_, failing=failing):
                current_saver().wait()
                if rank() == failing:
                    resource.setrlimit(resource.RLIMIT_FSIZE, (100, unlimited[1]))

            folder, history = f"{name_of(mode)}-{failing}", History()
            callbacks = [history, At(3, fill_disk), every_step(folder)]
            with pytest.raises(CheckpointError, match=rf"step=3\.ckpt failed on rank {failing}.*File too large"):
                fit(zero(**mode), data=same_batch(steps), callbacks=callbacks)
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
            torch.distributed.barrier()
            assert max(history.weights) <= 4
            assert listing(folder) == ["epoch=0-step=2.ckpt", "last.ckpt"]
            for name in listing(folder):
                assert_equal(dict(contents(f"{folder}/{name}")["state_dict"]), dict(history.weights[2]))


@each_layout
@on_ranks(2)
def test_a_disk_that_reports_being_full_only_at_the_end(layout):
    run = saved("a.ckpt", layout)
    before = open_checkpoint("a.ckpt").identity
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.fsync", side_effect=full), pytest.raises(CheckpointError, match="No space left"):
        run.save_checkpoint("a.ckpt")
    run.strategy.barrier()
    assert open_checkpoint("a.ckpt").identity == before and listing() == ["a.ckpt"]
    run.save_checkpoint("a.ckpt")
    assert open_checkpoint("a.ckpt").identity != before


def flip(path, offset):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)


@on_ranks(2)
def test_every_rank_refuses_a_damaged_checkpoint_before_training():
    for layout in LAYOUTS:
        run = saved(layout, layout)
        storages = list(open_checkpoint(layout).storages.values())
        # Only rank 1 reads these: a weight, and an optimizer's moment.
        weight, *_, moment = [storage.extents[1] for storage in storages if len(storage.extents) == 2]
        file = Path(weight.file.place.path)
        original = file.read_bytes()
        damages = [
            lambda: flip(file, weight.offset),  # noqa: B023
            lambda: flip(file, moment.offset),  # noqa: B023
            lambda: os.truncate(file, len(original) - 1),  # noqa: B023
            file.unlink,
        ]
        for damage in damages:
            run.strategy.barrier()
            if rank() == 0:
                file.write_bytes(original)
                damage()
            run.strategy.barrier()
            history = History()
            with pytest.raises(CheckpointError, match=rf"(?s){file.name}.*(checksum|truncated|rank 1|not exist)"):
                fit(zero(), ckpt_path=layout, max_epochs=2, callbacks=[history])
            assert history.first_step is None


@pytest.mark.parametrize("when", ["during", "after"])
def test_saving_on_rank_0_alone_says_to_call_it_on_every_rank(when):
    def script():
        agreement.STALEMATE_SECONDS = 1

        def save(run):
            if run.is_global_zero:
                with pytest.raises(CheckpointError, match="call save_checkpoint on every rank"):
                    run.save_checkpoint("a.ckpt")

        run = fit(zero(), callbacks=[At(1, save)] if when == "during" else [])
        if when == "after":
            save(run)
            if rank() == 1:
                with pytest.raises(RuntimeError, match="save_checkpoint"):
                    run.strategy.barrier()
        assert listing() == []

    launch(script, 2)


class Failing(Regressor):
    failing = (0, 1)

    def training_step(self, batch, index):
        if self.global_step == 2 and rank() in self.failing:
            raise KeyError("a bad batch")
        return super().training_step(batch, index)


def on_exception(folder):
    return every_step(folder, every_n_train_steps=99, save_on_exception=True)


@on_ranks(2)
def test_an_exception_on_all_ranks_saves_the_last_completed_step():
    for mode in MODES:
        history = History()
        with pytest.raises(KeyError, match="a bad batch"):
            fit(zero(**mode), model(Failing), same_batch(5), callbacks=[history, on_exception(name_of(mode))])
        assert_equal(dict(contents(f"{name_of(mode)}/last.ckpt")["state_dict"]), dict(history.weights[2]))


@pytest.mark.parametrize("failing", [0, 1])
@on_ranks(2)
def test_an_exception_on_one_rank_is_what_the_user_sees(failing):
    agreement.STALEMATE_SECONDS = 1
    module, history = model(Failing), History()
    module.failing = (failing,)
    with pytest.raises(KeyError if rank() == failing else RuntimeError, match="a bad batch"):
        fit(zero(), module, same_batch(5), callbacks=[history, on_exception("run")])
    for path in Path().glob("run/*"):
        assert_equal(dict(contents(path)["state_dict"]), dict(history.weights[2]))


@pytest.mark.parametrize("dying", [0, 2])
@pytest.mark.parametrize("mode", [MODES[0], MODES[3]], ids=name_of)
def test_the_other_ranks_end_when_one_dies_in_a_save(mode, dying, tmp_path):
    def die(*_):
        with open("maps", "a") as file:
            file.write(Path("/proc/self/maps").read_text())
        os.kill(os.getpid(), signal.SIGKILL)

    def script():
        if rank() == dying:
            os.pwrite = die
        fit(zero(**mode), callbacks=[every_step("run")], max_epochs=99)

    started = start(script, 3, folder=tmp_path)
    try:
        for index, (process, pipe) in enumerate(started):
            assert wait([process.sentinel], 60), f"rank {index} hangs"
            if index != dying:
                succeeded, error = cloudpickle.loads(pipe.recv_bytes())
                # Training goes on during a background save, and may be in one of Lightning's own collectives.
                assert not succeeded and ("RankLost" in error or (mode["async_checkpoint"] and "by peer" in error))
    finally:
        for process, _ in started:
            process.kill()
    assert not list(tmp_path.glob("run/*.ckpt"))
    shared_memory = [word for word in (tmp_path / "maps").read_text().split() if word.startswith("/dev/shm/")]
    assert not any(map(os.path.exists, shared_memory))


@on_ranks(3, limit=60)
def test_a_rank_that_lost_a_peer_releases_those_that_wait_for_it():
    torch.distributed.init_process_group("gloo")
    team, survivors = Team(torch.distributed.new_group()), torch.distributed.new_group([0, 1])
    torch.distributed.barrier()
    if rank() < 2:
        with pytest.raises(RankLost, match="died or exited"):
            team.share("done")
        torch.distributed.barrier(survivors)


@on_ranks(2)
def test_an_update_that_was_cut_short_is_not_saved():
    class Cut(Regressor):
        def optimizer_step(self, *arguments):
            super().optimizer_step(*arguments)
            if self.global_step == 2:
                raise KeyError("before the scheduler's step")

    with pytest.raises(KeyError, match="before the scheduler") as caught:
        fit(zero(), model(Cut), same_batch(5), callbacks=[on_exception("run")])
    assert "middle of an update" in caught.value.__notes__[0] and not list(Path().glob("run/*"))


def signalled(number, ranks):
    """A module whose third update is hit by a signal."""

    class Signalled(Regressor):
        def configure_optimizers(self):
            def send(*_):
                if self.global_step == 2 and rank() in ranks:
                    signal.raise_signal(number)

            both = super().configure_optimizers()
            both["optimizer"].register_step_post_hook(send)
            return both

    return model(Signalled)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@on_ranks(2)
def test_a_signal_in_mid_update_saves_a_completed_step_on_every_rank(number):
    straight = weights(fit(zero(), data=same_batch(6)))
    for mode, ranks in zip(MODES, [(0, 1), (0,), (1,), (0, 1)], strict=True):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(SIGTERMException if number == signal.SIGTERM else SystemExit):
            fit(zero(**mode), signalled(number, ranks), same_batch(6), callbacks=[on_exception(name_of(mode))])
        resumed = fit(zero(), data=same_batch(6), ckpt_path=f"{name_of(mode)}/last.ckpt")
        assert_equal(weights(resumed), straight)


@on_ranks(2)
def test_slurm_requeues_only_once_a_completed_step_is_committed():
    straight = weights(fit(zero(), data=same_batch(6)))
    os.environ.update(
        SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_JOB_NAME="job", SLURM_JOB_ID="7", SLURM_NODEID="0"
    )
    os.environ.update(SLURM_PROCID=str(rank()), SLURM_LOCALID=str(rank()))
    for mode, ranks in zip(MODES, [(0, 1), (0,), (1,), (0, 1)], strict=True):
        folder, at_requeue = name_of(mode), []

        def scontrol(_, folder=folder, at_requeue=at_requeue):
            at_requeue.append(contents(f"{folder}/hpc_ckpt_1.ckpt")["global_step"])

        options = {"data": same_batch(6), "default_root_dir": folder}
        with mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", scontrol):
            fit(zero(**mode), signalled(signal.SIGUSR1, ranks), plugins=[SLURMEnvironment()], **options)
        assert at_requeue == [3] * (rank() == 0)
        history = History()
        assert_equal(weights(fit(zero(), plugins=[SLURMEnvironment()], callbacks=[history], **options)), straight)
        assert history.first_step == 3


@on_ranks(2)
def test_a_save_or_load_may_take_longer_than_the_timeout():
    def slow_once(name):
        call, first = getattr(os, name), iter([rank() == 1])
        return mock.patch.object(os, name, lambda *arguments: time.sleep(3 * next(first, 0)) or call(*arguments))

    fit(zero())
    run = fit(zero(timeout=timedelta(seconds=2)))
    with slow_once("pwrite"):
        run.save_checkpoint("a.ckpt")
    with slow_once("preadv"):
        resumed = fit(zero(timeout=timedelta(seconds=2)), ckpt_path="a.ckpt")
    assert_equal(weights(resumed), weights(run))


@on_ranks(2)
def test_saving_and_resuming_many_times_leaks_nothing():
    def cycle():
        for mode in (MODES[1], MODES[2]):
            for epochs in (1, 2):
                module = model(build=lambda: nn.Sequential(nn.Linear(7, 9), nn.Linear(9, 5)))
                fit(zero(**mode), module, ckpt_path="last", max_epochs=epochs, callbacks=[every_step(name_of(mode))])
            if rank() == 0:
                shutil.rmtree(name_of(mode))
        del module
        gc.collect()
        tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
        return threading.active_count(), len(os.listdir("/proc/self/fd")), tensors

    first, later = cycle(), cycle()
    assert all(after <= before for before, after in zip(first, later, strict=True)), (first, later)
