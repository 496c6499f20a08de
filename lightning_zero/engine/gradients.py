"""Where reduced gradients are kept. Clipping and unscaling them takes no pass over their values."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_zero import torch_internals as internals
from lightning_zero.engine.unit import Slab, Unit
from lightning_zero.runtime.agreement import Demand
from lightning_zero.runtime.device import HOST, allocate
from lightning_zero.runtime.world import World
from lightning_zero.sharding.shard import Shard, Source
from lightning_zero.sharding.tensor import ShardedTensor, wrap
from lightning_zero_kernels import reference
from lightning_zero_kernels.layout import Layout


class Factor:
    """A multiplier on the device, fetched to the host at most once."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._value: float | None = None

    @property
    def value(self) -> float:
        if self._value is None:
            self._value = self.tensor.item()
        return self._value


class _Published:
    """A member's `.grad`. It serves again on later steps: thousands of new ones would keep Python's collector busy."""

    __slots__ = ("_state", "_when_alone", "grad")

    def __init__(self, shard: Shard, parameter: ShardedTensor) -> None:
        self.grad = wrap(Source(shard), parameter.window, parameter.device)
        self._state = self.grad._zero
        self._when_alone = self._references()

    def _references(self) -> tuple[int, int, int]:
        return sys.getrefcount(self.grad), internals.native_references(self.grad), sys.getrefcount(self._state[0])

    def is_as_new(self, parameter: ShardedTensor) -> bool:
        """Whether nothing else refers to the tensor or to a view of it, and nobody has changed what it is."""
        attributes = vars(self.grad)
        return (
            self._references() == self._when_alone
            and len(attributes) == 1
            and attributes.get("_zero") is self._state
            and self._state[1] is parameter.window
            and not self.grad.requires_grad
        )


class Gradients(Slab):
    """The buffer is 16-bit where that is exact, and its values are still to be multiplied by `factor`."""

    def __init__(self, unit: Unit, ledger: "Ledger", first_row: int) -> None:
        super().__init__(unit, "gradient")
        self.ledger, self.first_row = ledger, first_row
        self.layout = Layout(unit.layout.chunks, 1) if unit.world.size > 1 else unit.layout
        self.stats = ledger.local[first_row : first_row + len(unit.parameters)]
        self.factor: Factor | None = None
        self.measured = True
        self.dirty: set[int] = set()  # members whose part of the buffer may not be zero
        self._published: dict[int, _Published] = {}
        for index, numel in enumerate(unit.layout.numels):
            self.house(index, Shard(unit.world, numel, unit.dtype))

    def holds(self, index: int, grad: Tensor | None) -> bool:
        """Whether `grad` is the tensor that this slab gave to its member."""
        return type(grad) is ShardedTensor and grad.shard is self.shards[index] and grad.covers_shard()

    def publish(self, index: int) -> None:
        parameter = self.unit.parameters[index]
        if not self._keep_if_spare(index):
            self._published[index] = _Published(self.shards[index], parameter)
        parameter.grad = self._published[index].grad

    def _keep_if_spare(self, index: int) -> bool:
        """Lets go of the last `.grad` unless it can serve again."""
        if index in self._published and not self._published[index].is_as_new(self.unit.parameters[index]):
            del self._published[index]
        return index in self._published

    def retire(self, index: int) -> None:
        """The member's `.grad` is gone, but someone may have kept the tensor."""
        if not self._keep_if_spare(index) and (source := self.shards[index].shown_by()):
            source.freeze(self.unit.device.target)

    def is_in_use(self, index: int) -> bool:
        """Whether a tensor still shows this member's values, as `.grad` or set aside."""
        return not self._keep_if_spare(index) and self.shards[index].shown_by() is not None

    def _scale(self) -> Tensor | float:
        assert self.factor is not None
        return self.factor.value if self.unit.on_host else self.factor.tensor

    def read(self, index: int) -> Tensor:
        self.unit.await_event(self.unit.reduced)
        piece = self.piece(index).to(self.unit.dtype)
        return piece if self.factor is None else piece * self._scale()

    def edit(self, index: int) -> Tensor:
        self.make_plain()
        self.measured, self.ledger.totals = False, None
        return self.piece(index)

    def make_plain(self) -> None:
        """Leaves the true values in the buffer, in the parameters' dtype."""
        unit = self.unit
        unit.await_updates()
        unit.await_event(unit.reduced)
        if self.buffer is None:
            self.buffer = unit.zeros(unit.dtype)
        elif self.buffer.dtype is not unit.dtype:
            self.buffer = unit.zeros(unit.dtype).copy_(self.buffer)
        if self.factor is not None:
            for index in self.dirty:  # clipping an overflow gives a factor of NaN, which must not reach the padding
                self.piece(index).mul_(self._scale())
            self.factor, self.measured, self.ledger.totals = None, False, None

    def measure(self) -> None:
        if self.measured or self.buffer is None:
            return
        if self.unit.on_host:
            stats = allocate(self.stats.numel(), torch.float64, HOST).view_as(self.stats)
            reference.measure(self.buffer, self.layout, stats)
            self.stats.copy_(stats)
        else:
            self.unit.device.kernels.measure(self.buffer, self.layout, self.stats)
        self.measured = True

    def vacate(self) -> None:
        if any(map(self.is_in_use, self.shards)):
            super().vacate()


class Ledger:
    """Each gradient's sum of squares and non-finite flag, for this rank's slice and for the whole."""

    def __init__(self, world: World, units: list[Unit]) -> None:
        self._world = world
        rows = sum(len(unit.parameters) for unit in units)
        self.local = allocate(2 * rows, torch.float64, world.device.target).zero_().view(rows, 2)
        self.totals: Tensor | None = None
        self.slabs: list[Gradients] = []
        first_row = 0
        for unit in units:
            self.slabs.append(Gradients(unit, self, first_row))
            first_row += len(unit.parameters)
        self._norms: tuple[Any, Tensor] = None, self.local
        self._id = world.register(self)

    def serve(self, demand: Demand, verb: str, *arguments: Any) -> None:
        world = self._world
        with world.serving(demand):
            for slab in self.slabs:
                slab.measure()
            totals = (
                allocate(self.local.numel(), torch.float64, self.local.device).view_as(self.local).copy_(self.local)
            )
            if world.size > 1:
                world.collectives(totals.device, "gradients").all_reduce(totals)()
        self.totals = totals

    def _totals(self) -> Tensor:
        if self.totals is None:
            self._world.ask([(self._id, "measure")])
        assert self.totals is not None
        return self.totals

    def norms(self, rows: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
        """Indexing with a list would make the host wait for the device."""
        totals, factors = self._totals(), [slab.factor for slab in self.slabs]
        cached, column = self._norms
        if cached is None or cached[0] is not totals or cached[1] != factors:
            column = totals[:, 0].sqrt()
            for slab in self.slabs:
                if slab.factor is not None:
                    column[slab.first_row : slab.first_row + len(slab.stats)] *= slab.factor.tensor.abs()
            self._norms = (totals, factors), column
        if len(rows) == 1:
            return [column[rows[0]].to(dtype, copy=True)]
        norms = column.to(dtype, copy=True).unbind()
        return [norms[row] for row in rows]

    def any_non_finite(self, rows: Sequence[int]) -> Tensor:
        flags = self._totals()[:, 1].unbind()
        return torch.stack([flags[row] for row in rows]).any()
