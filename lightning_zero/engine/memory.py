"""How much memory model state takes, and which units stay on the GPU."""

from collections.abc import Sequence

import torch

from lightning_zero.engine.options import format_bytes
from lightning_zero.engine.unit import Unit
from lightning_zero.runtime import host, progress
from lightning_zero.runtime.device import Device
from lightning_zero.runtime.world import World

_CHECK_EVERY_BYTES = 2**24
_ADVICE = "Use more hosts, keep part of the model on the GPU with gpu_cache, or train fewer parameters."


def bytes_per_element(
    dtype: torch.dtype, trains: bool, moments: int, rounded: bool, narrow_gradients: bool, master_weights: bool
) -> int:
    """For a weight with all that goes with it. `rounded` is whether a 16-bit copy of it is kept."""
    size, rounded = dtype.itemsize, rounded and dtype.itemsize > 2
    weights = size + 2 * rounded
    if not trains:
        return weights
    state = 4 * (moments + 1) if master_weights and size == 2 else size * moments
    return weights + (2 if rounded and narrow_gradients else size) + state


def require_host_memory(world: World, needed: int, held: int) -> None:
    """Collective. Raises on every rank if any host lacks room for what its ranks have yet to allocate."""
    reports = world.exchange([host.identity(), needed, held, host.available_memory()], "the host memory check")
    for identity in dict.fromkeys(report[0] for report in reports):
        _, needs, holds, available = zip(*(report for report in reports if report[0] == identity), strict=True)
        if sum(needs) > sum(holds) + min(available):
            raise MemoryError(
                f"Model state needs {format_bytes(sum(needs))} of memory on host {identity.split()[0]}, but only "
                f"{format_bytes(sum(holds) + min(available))} is available to it. {_ADVICE}"
            )


class BuildWatch:
    """Stops a model from being built until the system kills the process."""

    def __init__(self, world: World) -> None:
        self._ranks, self._built, self._checked = world.ranks_on_host, 0, 0

    def __call__(self, added: int) -> None:
        progress.advance(added)
        self._built += added
        if self._built - self._checked >= _CHECK_EVERY_BYTES:
            self._checked = self._built
            host.return_freed_memory()
            if host.available_memory() < 4 * max(added, _CHECK_EVERY_BYTES) * self._ranks:
                built = self._built * self._ranks
                raise MemoryError(
                    f"The weights built so far take {format_bytes(built)} on this host and fill its memory. "
                    f"Training them with Adam needs at least {format_bytes(4 * built)}. {_ADVICE}"
                )


def fitting(costs: Sequence[int], budget: float) -> list[bool]:
    """The first units go first: they are needed soonest after an update, and their gradients arrive last."""
    chosen = []
    for cost in costs:
        chosen.append(cost <= budget)
        budget -= cost * chosen[-1]
    return chosen


class AutoCache:
    """Fills the GPU memory that the first steps left free, and gives it back as activations grow."""

    OBSERVED_STEPS = 2
    _MARGIN = 0.08  # of the GPU, for fragmentation

    def __init__(self, device: Device, units: list[Unit], costs: list[int]) -> None:
        self._device, self._costs = device, dict(zip(units, costs, strict=True))
        self._cached: list[Unit] = []
        self._steps, self._highest_seen = 0, 0
        self._ceiling = float("inf")

    def count_step(self) -> None:
        self._steps += 1

    def fill_when_due(self) -> None:
        if self._steps < self.OBSERVED_STEPS or self._ceiling < float("inf"):
            return
        limit, peak = self._device.memory_limit(), self._device.memory_peak()
        # What comes and goes between two checks, such as logits, must still fit when it is twice as large.
        self._ceiling = limit - max(self._MARGIN * limit, 2 * (peak - self._highest_seen))
        for unit, fits in zip(self._costs, fitting(list(self._costs.values()), self._ceiling - peak), strict=True):
            if fits:
                unit.move(to_host=False)
                self._cached.append(unit)

    def check(self) -> None:
        used = self._device.memory_used()
        self._highest_seen = max(self._highest_seen, used)
        while self._cached and used > self._ceiling:
            unit = self._cached.pop()
            unit.move(to_host=True)
            used -= self._costs[unit]
