"""Runs fused updates where their units live. Host updates go to threads, and overlap the next forward pass."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch import Tensor

from lightning_zero.engine.gradients import Factor
from lightning_zero.engine.unit import Unit
from lightning_zero.runtime import host
from lightning_zero.runtime.profiling import profiled
from lightning_zero.runtime.world import World

# Small enough that all threads work on the unit that is needed next, large enough to hide a task's Python.
_PIECE_NUMEL = 2**21


class Updater:
    def __init__(self, world: World) -> None:
        self._device = world.device
        threads = host.usable_cores(world.ranks_on_host)
        # A CPU rank with one core has nothing to overlap.
        alone = threads == 1 and world.device.is_host
        self._pool = None if alone else ThreadPoolExecutor(threads, thread_name_prefix="zero-update")

    def run(
        self,
        kernel: str,
        unit: Unit,
        part: slice,
        tensors: Sequence[Tensor | None],
        step: Any,
        factor: Factor | None,
        copy: Tensor | None,
    ) -> None:
        if not unit.on_host:
            with profiled("update"):
                *operands, copy = _parts([*tensors, copy], part)
                update = getattr(self._device.kernels, kernel)
                update(*operands, step, grad_factor=factor and factor.tensor, copy=copy)
            return
        from lightning_zero.optim import host_kernels  # numba takes a quarter of a second to import

        arguments = getattr(host_kernels, kernel), [*tensors, copy], step, factor.value if factor else 1.0
        if self._pool is None:
            _update_on_host(*arguments, part)
            return
        with profiled("update"):  # the profiler follows other threads only on request
            for start in range(part.start, part.stop, _PIECE_NUMEL):
                piece = slice(start, min(start + _PIECE_NUMEL, part.stop))
                unit.updates.append(self._pool.submit(_update_on_host, *arguments, piece))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()


def _parts(tensors: Sequence[Tensor | None], part: slice) -> list[Tensor | None]:
    return [None if tensor is None else tensor[part] for tensor in tensors]


def _update_on_host(kernel: Any, tensors: Sequence[Tensor | None], step: Any, factor: float, part: slice) -> None:
    with profiled("update"):
        *operands, copy = _parts(tensors, part)
        kernel(*operands, step, grad_factor=factor, copy=copy)
