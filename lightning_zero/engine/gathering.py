"""Gathers units just before they are needed, and holds the latest few."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_zero.engine.unit import Unit
from lightning_zero.runtime.agreement import Demand
from lightning_zero.runtime.collectives import Finish, finished
from lightning_zero.runtime.device import Event
from lightning_zero.runtime.profiling import profiled
from lightning_zero.runtime.world import World

Key = tuple[int, torch.dtype]  # a unit's number, and the dtype in which it is wanted
PREFETCH = 2
# Raw pointers to the latest gathers may be waiting for their kernel's launch.
_ALWAYS_HELD = 3


@dataclass(slots=True)
class _Held:
    whole: Tensor
    size: int = 0
    finish: Finish = finished
    ready: Event = None
    pass_number: int = -1


class Gatherer:
    def __init__(self, world: World, units: list[Unit], budget: float, keep_slices: bool) -> None:
        """`budget` is the bytes of wholes to hold. With `keep_slices`, an upload lasts until the weights change."""
        self.on_progress: Callable[[], None] = lambda: None
        self._world, self._device, self._units = world, world.device, units
        self._budget, self._keep_slices = budget, keep_slices
        self._stream = self._device.new_stream()
        self._held: OrderedDict[Key, _Held] = OrderedDict()
        self.held_bytes = 0
        self._uploads: dict[Key, Tensor] = {}
        self._dtypes: set[torch.dtype] = set()
        self._pass_number = 0
        self._traces: dict[str, list[Key]] = {}  # the order of use in the last pass of each kind
        self._trace: list[Key] = []
        self._expected: list[Key] = []
        self._cursor = 0
        self._aligned_in = 0
        self._id = world.register(self)
        for unit in units:
            unit.weights.lender, unit.weights.on_change = self.lend, self.drop

    def begin_pass(self, kind: str) -> None:
        self._pass_number += 1
        self._expected, self._cursor = self._traces.get(kind, []), 0
        self._trace = self._traces[kind] = []

    def lend(self, unit: Unit, dtype: torch.dtype) -> Tensor:
        """The unit's tensor-major whole, ready for the current stream."""
        key = unit.number, dtype
        if self._world.in_lockstep and self._world.size > 1:
            self._align()
        if self._device.is_on_side_stream():
            return self._lend_to_side_stream(key)
        held = self._held.get(key)
        if held is None or held.pass_number != self._pass_number:
            self.on_progress()
            held = self._obtain(key)
        self._held.move_to_end(key)
        return held.whole

    def _lend_to_side_stream(self, key: Key) -> Tensor:
        """The usual waits assume one compute stream."""
        self._device.follow_default_stream()
        held = self._obtain(key)
        held.pass_number = -1
        # A slab that is lent in place may have been cast on this stream just now.
        held.ready = held.ready or self._device.record()
        self._device.keep_for_current_stream(held.whole)
        return held.whole

    def _align(self) -> None:
        """In lockstep, a rank that held more than the others would run ahead and read slices they have yet to write."""
        if self._aligned_in != self._world.locksteps:
            self._aligned_in = self._world.locksteps
            for key in list(self._held):
                self._release(key)

    def _obtain(self, key: Key) -> _Held:
        wanted = list(dict.fromkeys([key, *self._predict(key)]))
        self._dtypes.add(key[1])
        for each in wanted:
            if each in self._held:
                self._held.move_to_end(each)
        while missing := [each for each in wanted if each not in self._held]:  # a write may be served meanwhile
            self._evict(sum(map(self._size, missing)), spare=len(wanted) - len(missing) + _ALWAYS_HELD)
            self._world.ask([(self._id, self._verb(number), number, str(dtype)[6:]) for number, dtype in missing])
        held = self._held[key]
        with profiled("wait for gather"):
            held.finish()
            self._device.wait(held.ready)
        held.finish, held.pass_number = finished, self._pass_number
        return held

    def _predict(self, key: Key) -> list[Key]:
        """What followed `key` in the last pass of this kind or, as when generating, earlier in this one."""
        if not self._world.computing or self._world.in_lockstep:
            return []
        self._trace.append(key)
        for trace, start in ((self._expected, self._cursor), (self._expected, 0), (self._trace, 0)):
            try:
                position = trace.index(key, start) + 1
            except ValueError:
                continue
            if trace is self._expected:
                self._cursor = position
            return trace[position : position + PREFETCH]
        return []

    def _verb(self, number: int) -> str:
        # In lockstep, a rank may write to its slice while another still reads it, so that one needs a copy.
        return "gather" if self._units[number].weights.shared is None or self._world.in_lockstep else "share"

    def _is_in_place(self, unit: Unit, dtype: torch.dtype) -> bool:
        """With one rank, a slab that is on the device is the whole already."""
        on_device = not unit.on_host or self._device.is_host
        return self._world.size == 1 and on_device and (dtype is unit.dtype or not self._device.is_host)

    def _size(self, key: Key) -> int:
        unit, dtype = self._units[key[0]], key[1]
        is_whole = self._verb(unit.number) == "share" and dtype is unit.dtype and len(unit.parameters) == 1
        return 0 if is_whole or self._is_in_place(unit, dtype) else unit.layout.size * self._world.size * dtype.itemsize

    def _evict(self, needed: int, spare: int) -> None:
        if self.held_bytes + needed > self._budget:
            for key in [key for key, held in self._held.items() if held.size][:-spare]:
                self._release(key)
                if self.held_bytes + needed <= self._budget:
                    break

    def _release(self, key: Key) -> None:
        if (held := self._held.pop(key, None)) is not None:
            held.finish()
            self.held_bytes -= held.size

    def drop(self, unit: Unit) -> None:
        """Finishes and forgets what was gathered from weights that are about to change."""
        for dtype in self._dtypes:
            self._release((unit.number, dtype))
            self._uploads.pop((unit.number, dtype), None)

    def serve(self, demand: Demand, verb: str, *arguments: Any) -> None:
        unit, dtype = self._units[arguments[0]], getattr(torch, arguments[1])
        if verb == "share":
            held = self._share(unit, dtype, demand.mine)
        elif demand.mine:
            held = self._gather_for_compute(unit, dtype)
        else:
            with self._world.serving(demand):
                held = self._gather(unit, dtype, unit.weights.in_dtype(dtype, keep=False))
        if not demand.mine:
            held.finish()
            return
        held.size = self._size((unit.number, dtype))
        self.held_bytes += held.size
        self._held[unit.number, dtype] = held
        self._dtypes.add(dtype)

    def _share(self, unit: Unit, dtype: torch.dtype, wanted: bool) -> _Held:
        """The ranks' slices lie side by side already. It is enough to hear that all are up to date."""
        shared = unit.weights.shared
        assert shared is not None
        unit.await_updates()
        with profiled("gather"):
            arrive = self._world.collectives(self._device.target).signal()
        if not wanted or not self._size((unit.number, dtype)):
            return _Held(shared, finish=arrive)
        return self._unpacking(unit, shared, arrive, self._device.empty(len(shared), dtype))

    def _gather_for_compute(self, unit: Unit, dtype: torch.dtype) -> _Held:
        device, key = self._device, (unit.number, dtype)
        in_place, uploads = self._is_in_place(unit, dtype), unit.on_host and not device.is_host
        local = unit.weights.in_dtype(dtype, keep=in_place or uploads)
        if in_place:
            return _Held(local.to(dtype))
        # Compute may be changing the weights, or still reading memory that this gather is about to be given.
        computed = device.record()
        with device.use(self._stream):
            device.wait(computed)
            if self._keep_slices and uploads:
                if key not in self._uploads:
                    self._uploads[key] = self._upload(local, dtype)
                local = self._uploads[key]
            held = self._gather(unit, dtype, local)
            held.ready = unit.gathered = device.record()
        return held

    def _upload(self, local: Tensor, dtype: torch.dtype) -> Tensor:
        if local.device.type != self._device.target.type:
            with profiled("copy"):
                local = self._device.empty(len(local), local.dtype).copy_(local, non_blocking=True)
        return local if local.dtype is dtype else self._device.empty(len(local), dtype).copy_(local)

    def _gather(self, unit: Unit, dtype: torch.dtype, local: Tensor) -> _Held:
        device, layout = self._device, unit.layout
        local = self._upload(local, dtype)
        if layout.world_size == 1 or not layout.size:
            return _Held(local)
        with profiled("gather"):
            whole = device.empty(layout.size * layout.world_size, dtype)
            # A lone tensor's rank-major order is its own.
            packed = whole if len(layout.numels) == 1 else device.empty(len(whole), dtype)
            held = self._unpacking(
                unit, packed, self._world.collectives(device.target).all_gather(packed, local), whole
            )
            if not device.is_host:  # a device only queues the work
                held.finish()
        return held

    def _unpacking(self, unit: Unit, packed: Tensor, arrive: Finish, whole: Tensor) -> _Held:
        pending = [packed]

        def finish() -> None:
            arrive()
            if pending and (arrived := pending.pop()) is not whole:
                self._device.kernels.gather(arrived, unit.layout, whole)

        return _Held(whole, finish=finish)
