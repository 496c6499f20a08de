"""Saving, resuming and consolidating stream: their extra memory does not grow with the model."""

import ctypes
import os
import re
from pathlib import Path

from checkpoint.saving import At, each_layout, fit, model
from ranks import launch, rank
from scenarios import zero
from torch import nn

from lightning_zero import consolidate

WIDTH = 1024  # a layer's weight takes 4 MB, and 12 MB with Adam's moments
LAYERS = int(os.environ.get("CHECKPOINT_LAYERS", "30"))


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_of(action):
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = megabytes("VmRSS")
    action()
    return megabytes("VmHWM") - before


@each_layout
def test_extra_memory_is_the_same_at_ten_times_the_size(layout):
    def peaks(layers):
        def build():
            return nn.Sequential(
                nn.Linear(7, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(layers)), nn.Linear(WIDTH, 5)
            )

        def measure(run):
            run.save_checkpoint("warm.ckpt", weights_only=True)
            found["save"] = peak_of(lambda: run.save_checkpoint("a.ckpt"))
            found["load"] = peak_of(lambda: run.strategy.load_model_state_dict(run.strategy.load_checkpoint("a.ckpt")))
            # The old moments are alive until the new ones replace them, and each rank has half of them.
            restore = peak_of(lambda: run.strategy.load_optimizer_state_dict(run.strategy.load_checkpoint("a.ckpt")))
            found["optimizer"] = restore - 4 * layers

        found = {}
        fit(zero(checkpoint_layout=layout), model(build=build), callbacks=[At(1, measure)], limit_train_batches=1)
        if rank() == 0:
            found["consolidate"] = peak_of(lambda: consolidate("a.ckpt", "whole.ckpt"))
        return found

    for small, large in launch(lambda: (peaks(LAYERS // 10), peaks(LAYERS)), 2):
        print(f"extra MiB with {LAYERS // 10} layers: {small}, with {LAYERS}: {large}")
        assert max(*small.values(), *large.values()) < 32, (small, large)
