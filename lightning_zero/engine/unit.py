"""A group of parameters, and the buffers that hold this rank's share of everything about them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from lightning_zero.engine.grouping import Group
from lightning_zero.runtime.arena import Arenas
from lightning_zero.runtime.device import HOST, Event, allocate
from lightning_zero.runtime.profiling import profiled
from lightning_zero.runtime.world import World
from lightning_zero.sharding.shard import Shard
from lightning_zero_kernels.layout import span


class Unit:
    def __init__(
        self, number: int, group: Group, world: World, arenas: Arenas, on_host: bool, shared: Tensor | None
    ) -> None:
        """`shared` is memory for all ranks' weights, if they can see each other's."""
        self.number, self.world, self.device, self.on_host = number, world, world.device, on_host
        self.names, self.parameters = list(group.members), list(group.members.values())
        self.dtype, self.small, self.layout = group.first.dtype, group.small, group.layout(world.size)
        self.lengths = [stop - start for start, stop in (span(n, world.size, world.rank) for n in self.layout.numels)]
        self.slabs: list[Slab] = []
        self.updates: list[Future] = []  # host threads that are changing the slabs
        self.gathered: Event = None  # the last transfer that read the weights
        self.reduced: Event = None  # the last transfer that wrote the gradients
        self.on_slow_read: Callable[[str], None] = lambda _: None
        self._arenas = arenas
        self.weights = Weights(self, shared.view(self.dtype) if shared is not None and len(shared) else None)

    def zeros(self, dtype: torch.dtype) -> Tensor:
        if self.on_host:
            return self._arenas.take(self.layout.size, dtype)
        return allocate(self.layout.size, dtype, self.device.target).zero_()

    def await_updates(self) -> None:
        if self.updates:
            with profiled("wait for update"):
                for update in self.updates:
                    update.result()
            self.updates = []

    def await_event(self, event: Event) -> None:
        """Holds back whoever works on this unit's slabs: the host, or the current stream."""
        (self.device.synchronize if self.on_host else self.device.wait)(event)

    def settle(self) -> None:
        """Waits for everything that touches the slabs."""
        self.weights.prepare_change()
        self.await_event(self.reduced)

    def move(self, to_host: bool) -> None:
        """Only this rank's concern: no collective depends on where a slab is."""
        with self.world.present():
            self.settle()
            self.on_host = to_host
            self.weights.forget_copies()
            for slab in self.slabs:
                if slab.buffer is not None:
                    slab.buffer = self.zeros(slab.buffer.dtype).copy_(slab.buffer)
            self.world.mark_written()


class Slab:
    """The home of one shard for each member of a unit."""

    def __init__(self, unit: Unit, role: str, dtype: torch.dtype | None = None) -> None:
        self.unit, self.role = unit, role
        self.buffer = None if dtype is None else unit.zeros(dtype)
        self.shards: dict[int, Shard] = {}
        unit.slabs.append(self)

    def piece(self, index: int) -> Tensor:
        assert self.buffer is not None
        start = self.unit.layout.offsets[index]
        return self.buffer[start : start + self.unit.lengths[index]]

    def house(self, index: int, shard: Shard) -> None:
        """Makes this the shard's home, and moves in the slice that it has."""
        if (earlier := self.shards.get(index)) is not None and earlier.home is self:
            earlier.slice, earlier.home = self.read(index).clone(), None
        if shard.slice is not None or shard.home is not None:
            self.edit(index).copy_(shard.read())
        shard.slice, shard.home, shard.index = None, self, index
        self.shards[index] = shard

    def read(self, index: int) -> Tensor:
        self.unit.await_updates()
        return self.piece(index)

    def edit(self, index: int) -> Tensor:
        return self.read(index)

    def lend(self, index: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, int] | None:
        return None

    def note_slow_read(self, index: int) -> None:
        self.unit.on_slow_read(f"the {self.role} of {self.unit.names[index]}")

    def vacate(self) -> None:
        """Leaves each shard loose, with its slice on the host."""
        for index, shard in self.shards.items():
            if shard.home is self and self.buffer is not None:
                shard.slice, shard.home = self.read(index).to(HOST), None


class Weights(Slab):
    """Beside the weights, it may keep them rounded to the dtype in which the model computes."""

    buffer: Tensor

    def __init__(self, unit: Unit, shared: Tensor | None) -> None:
        super().__init__(unit, "weight")
        self.shared = shared  # rank-major
        self.buffer = unit.zeros(unit.dtype) if shared is None else shared.view(unit.world.size, -1)[unit.world.rank]
        self.rounded: Tensor | None = None
        self.rounded_is_stale = True
        self.edits = 0  # so that master weights notice them
        self.lender: Callable[[Unit, torch.dtype], Tensor] | None = None
        self.on_change: Callable[[Unit], None] = lambda _: None
        self._starts = [offset * unit.world.size for offset in unit.layout.offsets]
        for index, parameter in enumerate(unit.parameters):
            self.house(index, parameter.shard)

    def prepare_change(self) -> None:
        self.unit.await_updates()
        self.unit.await_event(self.unit.gathered)
        self.on_change(self.unit)

    def edit(self, index: int) -> Tensor:
        self.prepare_change()
        self.rounded_is_stale = True
        self.edits += 1
        return self.piece(index)

    def forget_copies(self) -> None:
        self.on_change(self.unit)
        self.rounded, self.rounded_is_stale = None, True

    def in_dtype(self, dtype: torch.dtype, keep: bool) -> Tensor:
        """The buffer to gather `dtype` from: the rounded copy, if one is there or is worth keeping."""
        self.unit.await_updates()
        if keep and dtype is not self.unit.dtype and self.rounded is None:
            self.rounded = self.unit.zeros(dtype)
        if self.rounded is None or self.rounded.dtype is not dtype or (self.rounded_is_stale and not keep):
            return self.buffer
        if self.rounded_is_stale:
            self.rounded.copy_(self.buffer)
            self.rounded_is_stale = False
        return self.rounded

    def lend(self, index: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, int] | None:
        unit = self.unit
        if self.lender is None or device != unit.device.target:
            return None
        if unit.small and dtype is not unit.dtype:  # one gather serves both the members that are cast and the rest
            start = self._starts[index]
            return self.lender(unit, unit.dtype)[start : start + unit.layout.numels[index]].to(dtype), 0
        whole = self.lender(unit, dtype)
        return whole, whole.storage_offset() + self._starts[index]  # type: ignore[return-value]


def contiguous_runs(unit: Unit, keys: Sequence[Any]) -> list[tuple[slice, Any]]:
    """Ranges of a slab whose members have equal keys. Members whose key is None are left out."""
    runs: list[tuple[slice, Any]] = []
    for key, start, chunk in zip(keys, unit.layout.offsets, unit.layout.chunks, strict=True):
        if key is None or not chunk:
            continue
        joins = runs and runs[-1][0].stop == start and runs[-1][1] == key
        runs.append((slice(runs.pop()[0].start if joins else start, start + chunk), key))
    return runs
