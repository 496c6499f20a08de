"""Averages a unit's gradients over the ranks, and adds this rank's slice of the result to its slab."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_zero.engine.gradients import Gradients
from lightning_zero.runtime import host
from lightning_zero.runtime.collectives import Finish
from lightning_zero.runtime.profiling import profiled
from lightning_zero.runtime.world import World

_IN_FLIGHT = 2
# On a CPU, freed gradients leave holes in the heap that others of their size do not fit. Trimming the holes took
# the benchmark's wide shape from 12.6 to 10.5 bytes a parameter, for a fifth more time in page faults.
_TRIM_EVERY_BYTES = 2**27
_MAPPED_BYTES = 2**25  # glibc gives larger blocks back by itself


class _Reduction(NamedTuple):
    finish: Finish
    inputs: Any  # not to be freed before `finish`


class Reducer:
    def __init__(self, world: World, gradient_bytes: int) -> None:
        self._trims = world.device.is_host and gradient_bytes > 2 * _TRIM_EVERY_BYTES
        self._untrimmed = 0
        self._world, self._device = world, world.device
        self._stream = self._device.new_stream()
        self._running: deque[_Reduction] = deque()

    def reduce(self, slab: Gradients, tensors: Sequence[Tensor | None], add: bool, may_narrow: bool) -> None:
        """Collective. Without `add`, the slab's values are replaced."""
        unit, device = slab.unit, self._device
        self.drain(leave=_IN_FLIGHT - 1)
        unit.await_updates()
        self._prepare_buffer(slab, tensors, add, may_narrow)
        slab.ledger.totals = None
        if not unit.layout.size:
            return
        computed = device.record()
        with profiled("reduce"), device.use(self._stream):
            device.wait(computed)
            finish = self._start(slab, tensors, add)
            if not device.is_host:
                finish()
                done = unit.reduced = device.record()
                finish = lambda: device.wait(done)  # noqa: E731
        self._running.append(_Reduction(finish, tensors))
        if self._trims:
            self._untrimmed += sum(each.nbytes for each in tensors if each is not None and each.nbytes < _MAPPED_BYTES)
            if self._untrimmed > _TRIM_EVERY_BYTES:
                self._untrimmed = 0
                host.return_freed_memory()

    def drain(self, leave: int = 0) -> None:
        with profiled("wait for reduce"):
            while len(self._running) > leave:
                self._running[0].finish()
                self._running.popleft()

    def _prepare_buffer(self, slab: Gradients, tensors: Sequence[Tensor | None], add: bool, may_narrow: bool) -> None:
        """One rank's single 16-bit gradient needs no more bits. A sum is never rounded to save bytes."""
        unit, dtypes = slab.unit, {each.dtype for each in tensors if each is not None}
        exact = may_narrow and not add and self._world.size == 1 and len(dtypes) == 1 and not self._device.is_host
        dtype = dtypes.pop() if exact else unit.dtype
        if not add:
            slab.factor = None
        if slab.buffer is None:
            slab.buffer = unit.zeros(dtype)
        elif slab.factor is not None or slab.buffer.dtype not in (dtype, unit.dtype):
            slab.make_plain()

    def _start(self, slab: Gradients, tensors: Sequence[Tensor | None], add: bool) -> Finish:
        layout, device, ranks = slab.unit.layout, self._device, self._world.size
        if ranks == 1:
            return lambda: self._store(slab, tensors, add)
        assert slab.buffer is not None
        wide, packed = torch.promote_types(slab.unit.dtype, torch.float32), tensors[0]
        if len(tensors) > 1 or packed is None or packed.dtype is not wide or len(packed) != ranks * layout.size:
            packed = device.empty(ranks * layout.size, wide)
            device.kernels.partition(tensors, layout, packed)
        direct = device.is_host and not add and slab.buffer.dtype is wide
        summed = slab.buffer if direct else device.empty(layout.size, wide)
        arrive = self._world.collectives(device.target, "gradients").reduce_scatter(summed, packed)

        def finish() -> None:
            arrive()
            if direct:
                summed.div_(ranks)
                slab.measured = False
            else:
                self._store(slab, summed.split(list(layout.chunks)), add)

        return finish

    def _store(self, slab: Gradients, tensors: Sequence[Tensor | None], add: bool) -> None:
        device, buffer = self._device, slab.buffer
        assert buffer is not None
        out = buffer
        if slab.unit.on_host and not device.is_host:
            out = device.empty(len(buffer), buffer.dtype)
            if add:  # adding on the device keeps the norm there too, and costs the host less than adding itself
                with profiled("copy"):
                    out.copy_(buffer, non_blocking=True)
        # On a GPU the sums of squares come free with this pass. On a CPU they wait until someone asks.
        slab.measured = not device.is_host
        stats = slab.stats if slab.measured else None
        scale = 1 / self._world.size
        device.kernels.partition(tensors, slab.layout, out, scale=scale, previous=out if add else None, stats=stats)
        if out is not buffer:
            with profiled("copy"):
                buffer.copy_(out, non_blocking=True)
