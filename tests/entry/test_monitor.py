"""The monitor's copy time, on a simulated device whose link moves a byte a millisecond."""

from unittest import mock

import pytest
import torch
from lightning.pytorch.loggers import Logger
from ranks import on_ranks
from simulated.device import SimulatedDevice
from simulated.ordering import machine
from simulated.runs import Run, assert_no_race, fit

from lightning_zero import ZeroMonitor


def bytes_copied(log):
    return sum(work.host_bytes for work in log if work.kind in ("upload", "download"))


class Stamp:
    def __init__(self):
        self.stream, self.position = machine.stream, len(machine.log)

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return bytes_copied(work for work in machine.log[self.position : end.position] if work.timeline is self.stream)


class Recorder(Logger):
    name = version = "recorder"

    def __init__(self):
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        self.rows.append((metrics, len(machine.log)))


def last_step(run):
    """The monitor's figures, and the bytes that the engine's own streams copied meanwhile."""
    logger = Recorder()
    with mock.patch.object(SimulatedDevice, "stamp", Stamp):
        fit(run, callbacks=[ZeroMonitor()], logger=logger, log_every_n_steps=1)
    assert_no_race(run)
    (_, start), (metrics, stop) = logger.rows[-2:]
    return metrics, bytes_copied(work for work in machine.log[start:stop] if work.timeline is not machine.stream)


@on_ranks(2)
def test_copy_time_is_the_time_that_the_link_was_busy():
    for run in (Run(accumulate=2), Run(stage=2, offload="optimizer", precision="bf16-mixed")):
        metrics, copied = last_step(run)
        assert copied > 0 and metrics["zero/copy_ms"] == pytest.approx(copied)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fit(Run(steps=1))
    assert "zero::copy" in {event.name for event in profile.events()}
    metrics, copied = last_step(Run(offload=False))
    assert copied == 0 and "zero/copy_ms" not in metrics
