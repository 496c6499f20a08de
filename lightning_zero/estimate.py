"""Calculates the memory that a run needs under each setting, by the engine's own rules. Activations are not counted."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from lightning_zero.engine.engine import HELD_UNITS
from lightning_zero.engine.memory import bytes_per_element
from lightning_zero.engine.options import Offload
from lightning_zero.runtime.device import DEVICE_TYPES, Device

# The dtype of the parameters, and that in which the model computes.
PRECISIONS = {
    "32-true": (torch.float32, torch.float32),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
    "bf16-true": (torch.bfloat16, torch.bfloat16),
    "16-true": (torch.float16, torch.float16),
    "64-true": (torch.float64, torch.float64),
}
MOMENTS = {"adam": 2, "momentum": 1, "sgd": 0}


class Setting(NamedTuple):
    stage: int
    offload: Offload


# From the least traffic to the most.
SETTINGS = [
    *(Setting(stage, offload) for offload in (Offload.NOTHING, Offload.OPTIMIZER) for stage in (1, 2, 3)),
    Setting(3, Offload.EVERYTHING),
]


class ModelSize(NamedTuple):
    """In elements. `largest` is that of one tensor, and 0 where it is unknown."""

    parameters: int
    trainable: int
    largest: int = 0


@dataclass(frozen=True)
class Run:
    accelerator: str = "cuda"
    devices: int = 1
    nodes: int = 1
    precision: str = "bf16-mixed"
    moments: int = 2
    master_weights: bool = False
    accumulates: bool = False

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def device(self) -> type[Device]:
        return DEVICE_TYPES[self.accelerator]


class Memory(NamedTuple):
    """Bytes. `state` and `buffers` are on each device, and `host` is what all of a node's ranks offload."""

    state: int
    buffers: int
    host: int

    @property
    def device(self) -> int:
        return self.state + self.buffers


def estimate(model: ModelSize, run: Run, setting: Setting) -> Memory:
    dtype, computed = PRECISIONS[run.precision]
    offloads = setting.offload is not Offload.NOTHING and not run.device.is_host
    rounded = dtype is not computed and not run.device.is_host and (offloads or run.ranks == 1)
    narrow_gradients = run.ranks == 1 and not run.accumulates
    trained, frozen = (
        bytes_per_element(dtype, trains, run.moments, rounded, narrow_gradients, run.master_weights)
        for trains in (True, False)
    )
    slices = (model.trainable * trained + (model.parameters - model.trainable) * frozen) // run.ranks
    weights = model.parameters * computed.itemsize
    # Weights are whole already on one rank's device, and for CPU ranks that read each other's slices.
    alone = run.ranks == 1 and not offloads and (rounded or dtype is computed)
    if alone or (run.device.is_host and run.nodes == 1 and dtype is computed):
        kept, gathered = 0, 0
    elif setting.stage < 3:
        kept, gathered = weights, 0
    else:
        kept = weights // run.ranks if offloads and setting.offload is Offload.OPTIMIZER else 0
        held = HELD_UNITS * 4 * run.device.unit_numel + _excess(model, run) * computed.itemsize
        gathered = 0 if kept == weights else min(weights, held)
    if setting.stage == 1 and run.accumulates:
        kept += model.trainable * dtype.itemsize
    buffers = gathered + _gradients_in_flight(model, run)
    return Memory(kept, buffers, slices * run.devices) if offloads else Memory(kept + slices, buffers, 0)


def _excess(model: ModelSize, run: Run) -> int:
    """A tensor is never split between units, so the largest can exceed a unit's size."""
    return max(0, model.largest - run.device.unit_numel)


def _gradients_in_flight(model: ModelSize, run: Run) -> int:
    """One unit's gradients are arriving while two are reduced, which between ranks takes an fp32 copy."""
    unit = min(model.trainable, run.device.unit_numel) if not run.device.is_host else run.device.alone_numel
    whole = min(model.trainable, 3 * unit + _excess(model, run))
    return whole * (PRECISIONS[run.precision][1].itemsize + 4 * (run.ranks > 1))
