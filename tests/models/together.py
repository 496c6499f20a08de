"""Runs many scenarios in one launch of ranks, and names the one that fails."""

import ctypes
import gc
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from ranks import launch

from lightning_zero.engine import engine
from lightning_zero.runtime.device import Device


class Scenarios(dict):
    """Use it as a decorator to add a scenario."""

    def __call__(self, scenario):
        self[scenario.__name__] = scenario
        return scenario

    def needing_torchscript(self, scenario):
        """torch 2.16 has dropped it."""
        return self(scenario) if hasattr(torch.jit, "script") else scenario

    def run(self, ranks, check=lambda scenario: scenario()):
        launch(partial(_run_each, dict(self), check), ranks, limit=400)


def _run_each(scenarios, check):
    gc.freeze()  # or each collection would walk all of torch
    for name, scenario in scenarios.items():
        try:
            with units_of(64):
                check(scenario)
        except BaseException as error:  # as pytest's failures are
            raise AssertionError(f"the scenario `{name}` failed") from error


@contextmanager
def units_of(numel):
    """Tiny models would fit one unit, and nothing would ever be gathered twice."""
    with (
        mock.patch.multiple(Device, unit_numel=numel, alone_numel=numel),
        mock.patch.object(engine, "HELD_UNITS", 2),
    ):
        yield


def private_bytes():
    """The memory that this process has written to and still holds. Mapped files do not count."""
    ctypes.CDLL(None).malloc_trim(0)
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))


def settled_bytes():
    gc.collect()
    return private_bytes()
