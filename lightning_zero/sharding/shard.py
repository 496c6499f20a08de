"""One flat tensor, cut across the ranks."""

import weakref
from typing import Any, Protocol

import torch
from torch import Tensor

from lightning_zero.errors import RankLost
from lightning_zero.runtime.agreement import Demand
from lightning_zero.runtime.arena import allocate_lasting
from lightning_zero.runtime.device import HOST, allocate
from lightning_zero.runtime.world import World
from lightning_zero_kernels.layout import chunk_size, span


class Home(Protocol):
    def read(self, index: int) -> Tensor: ...

    def edit(self, index: int) -> Tensor: ...

    def lend(self, index: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, int] | None:
        """A buffer with the whole in it and the whole's offset, if the home has a fast way to one."""

    def note_slow_read(self, index: int) -> None: ...


class Shard:
    """All ranks must create the same shards in the same order."""

    __slots__ = ("__weakref__", "dtype", "home", "id", "index", "latest", "numel", "offered", "slice", "span", "world")

    def __init__(self, world: World, numel: int, dtype: torch.dtype, local: Tensor | None = None) -> None:
        self.world, self.numel, self.dtype = world, numel, dtype
        self.span = span(numel, world.size, world.rank)
        self.slice = local
        self.home: Home | None = None
        self.index = 0
        self.offered: Tensor | None = None  # a whole on its way into or out of a collective
        self.latest: weakref.ref[Source] | None = None
        self.id = world.register(self)

    @classmethod
    def empty(cls, world: World, numel: int, dtype: torch.dtype, place: torch.device) -> "Shard":
        start, stop = span(numel, world.size, world.rank)
        return cls(world, numel, dtype, allocate_lasting(stop - start, dtype, place))

    def shown_by(self) -> "Source | None":
        """The source of the tensors that still show this shard, if there are any."""
        source = self.latest and self.latest()
        return source if source and source.is_shard else None

    def read(self) -> Tensor:
        """This rank's slice, not to be written to."""
        return self.home.read(self.index) if self.home else self._loose_slice()

    def edit(self) -> Tensor:
        """This rank's slice, to be written to under `World.writing`."""
        return self.home.edit(self.index) if self.home else self._loose_slice()

    def _loose_slice(self) -> Tensor:
        assert self.slice is not None
        return self.slice

    def cut(self, whole: Tensor) -> Tensor:
        return whole[self.span[0] : self.span[1]]

    def lend(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, int]:
        """A buffer with the whole in it, not to be written to, and the whole's offset."""
        if self.home:
            if lent := self.home.lend(self.index, dtype, device):
                return lent
            self.home.note_slow_read(self.index)
        whole = self.collect(device).to(dtype)
        return whole, whole.storage_offset()  # type: ignore[return-value]

    def collect(self, device: torch.device) -> Tensor:
        """Gathers this shard alone. With one rank, the result may be the slice itself."""
        if self.world.size == 1:
            return self.read().to(device)
        on_device = device.type != "cpu" and device == self.world.device.target
        with self.world.present():
            self.world.ask([(self.id, "collect", on_device)])
            whole, self.offered = self.offered, None
        if whole is None:
            raise RankLost("Another rank has dropped this tensor. Call `full_state_dict(module)` on every rank first.")
        return whole.to(device)

    def assign(self, whole: Tensor, label: str, merge: bool = False) -> None:
        """Writes rank 0's `whole`. With `merge`, other ranks' changes count where lower ranks made none."""
        world = self.world
        if world.size == 1 or world.in_lockstep:
            with world.writing(label):
                self.edit().copy_(self.cut(whole))
            return
        on_device = whole.device.type != "cpu" and whole.device == world.device.target
        with world.present():
            self.offered = whole
            try:
                with world.writing(label, (self.id, "take", on_device, merge)):
                    pass
            finally:
                self.offered = None

    def serve(self, demand: Demand, verb: str, on_device: bool, *arguments: Any) -> None:
        via = self.world.device.target if on_device else HOST
        if not demand.unanimous and not all_ranks_have(self.world, True):
            return
        if verb == "take":
            self.world.await_readers()  # this rank may be making no write of its own
        with self.world.serving(demand):
            if verb == "collect":
                self._serve_collect(via, demand)
            elif arguments[0] and demand.unanimous:
                self._serve_merge(via)
            else:
                self.scatter(self.offered, via)

    def _serve_collect(self, via: torch.device, demand: Demand) -> None:
        chunk, mine = chunk_size(self.numel, self.world.size), self.read()
        padded, whole = allocate(chunk, self.dtype, via), allocate(chunk * self.world.size, self.dtype, via)
        padded[: len(mine)].copy_(mine)
        self.world.collectives(via).all_gather(whole.view(torch.uint8), padded.view(torch.uint8))()
        if demand.mine:
            self.offered = whole[: self.numel]

    def _slice_bytes(self) -> list[int]:
        spans = (span(self.numel, self.world.size, rank) for rank in range(self.world.size))
        return [(stop - start) * self.dtype.itemsize for start, stop in spans]

    def scatter(self, whole: Tensor | None, via: torch.device) -> None:
        """Collective: each rank takes its slice of rank 0's `whole`."""
        world, sizes = self.world, self._slice_bytes()
        mine = _as_bytes(self.edit())
        incoming = mine if mine.device == via else allocate(len(mine), torch.uint8, via)
        if world.rank == 0:
            assert whole is not None
            outgoing, outgoing_sizes = _as_bytes(whole.to(via)), sizes
        else:
            outgoing, outgoing_sizes = incoming[:0], [0] * world.size
        world.collectives(via).all_to_all(
            incoming, outgoing, [len(incoming)] + [0] * (world.size - 1), outgoing_sizes
        )()
        if incoming is not mine:
            mine.copy_(incoming)

    def _serve_merge(self, via: torch.device) -> None:
        assert self.offered is not None
        world, sizes = self.world, self._slice_bytes()
        mine = self.edit()
        proposals = allocate(len(mine) * world.size, self.dtype, via)
        incoming_sizes = [sizes[world.rank]] * world.size
        world.collectives(via).all_to_all(
            _as_bytes(proposals), _as_bytes(self.offered.to(via)), incoming_sizes, sizes
        )()
        merged = old = mine.to(via)
        for proposal in reversed(proposals.view(world.size, len(mine)).unbind()):
            merged = torch.where(proposal != old, proposal, merged)
        mine.copy_(merged)


def _as_bytes(flat: Tensor) -> Tensor:
    return flat.view(torch.uint8) if len(flat) else flat.new_empty(0, dtype=torch.uint8)


def all_ranks_have(world: World, have: bool) -> bool:
    """Collective. One rank may ask for a shard that another has already dropped."""
    count = allocate(1, torch.int32, HOST).fill_(have)
    world.collectives(HOST).all_reduce(count)()
    return int(count) == world.size


class Source:
    """What a tensor and its views read: a shard, perhaps as another dtype, or else a frozen copy of the whole."""

    __slots__ = ("__weakref__", "donor", "dtype", "frozen", "is_weight", "shard")

    def __init__(self, shard: Shard, dtype: torch.dtype | None = None) -> None:
        self.shard = shard
        self.dtype = dtype or shard.dtype
        self.frozen: Tensor | None = None
        self.is_weight = False  # then only a parameter, and no view of one, may give the shard new values by `.data =`
        self.donor: weakref.ref[Source] | None = None  # the source that `.data =` copied into this one
        if dtype is None:
            shard.latest = weakref.ref(self)

    @property
    def is_shard(self) -> bool:
        return self.frozen is None and self.dtype is self.shard.dtype

    def copy_of_whole(self, device: torch.device) -> Tensor:
        buffer, offset = self.shard.lend(self.dtype, device)
        return allocate(self.shard.numel, self.dtype, device).copy_(
            buffer.as_strided((self.shard.numel,), (1,), offset)
        )

    def freeze(self, device: torch.device) -> None:
        """Keeps today's values, whatever happens to the shard."""
        if self.frozen is None:
            self.frozen = self.copy_of_whole(device)


# Autocast's casts. Autograd saves them for backward, and they take no memory unless their shard is about to change.
_casts: "weakref.WeakKeyDictionary[Source, torch.device]" = weakref.WeakKeyDictionary()


def lazy_cast(shard: Shard, dtype: torch.dtype, device: torch.device) -> Source:
    source = Source(shard, dtype)
    _casts[source] = device
    return source


def _freeze_casts() -> None:
    while _casts:
        source, device = _casts.popitem()
        source.freeze(device)


def prepare(world: World) -> None:
    """Lets a world serve shards."""
    if _freeze_casts not in world.before_write:
        world.before_write.append(_freeze_casts)
    world.on_missing = lambda _, verb, *__: verb in ("collect", "take") and all_ranks_have(world, False)
