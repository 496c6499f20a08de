"""Memory for callers that take a weight's address. They never say when they are done, so it lasts until a write."""

import weakref
from collections import deque

import torch
from torch import Tensor

from lightning_zero.runtime.world import World
from lightning_zero.sharding.shard import Source

_copies: "weakref.WeakKeyDictionary[Source, Tensor]" = weakref.WeakKeyDictionary()
# A kernel's launch takes all its pointers before it reads any. Holding every one would hold the whole model.
_latest: deque[Tensor] = deque(maxlen=8)


def lasting_copy(source: Source, device: torch.device) -> Tensor:
    """The flat whole, at the same address for every tensor that shares `source`."""
    if source.frozen is not None:
        return source.frozen
    if source.shard.world.computing:
        return held(source.shard.world, source.copy_of_whole(device))
    if source not in _copies or _copies[source].device != device:
        _copies[source] = source.copy_of_whole(device)
        _expire_before_write(source.shard.world)
    return _copies[source]


def held(world: World, whole: Tensor) -> Tensor:
    """Keeps memory that was lent inside a step from being reused straight away."""
    if not any(each.data_ptr() == whole.data_ptr() for each in _latest):
        _latest.append(whole)
        _expire_before_write(world)
    return whole


def _expire_before_write(world: World) -> None:
    if _expire not in world.before_write:
        world.before_write.append(_expire)


def _expire() -> None:
    """Frees the copies, and raises if one was written to."""
    _latest.clear()
    copies = list(_copies.items())
    _copies.clear()
    for source, whole in copies:
        if source.is_shard and source.shard.home and not _same_bits(source.shard.cut(whole), source.shard.read()):
            raise RuntimeError(
                "A sharded tensor was changed through a raw pointer, which reaches only a copy of it. "
                "Make that change inside `with lightning_zero.gathered(module):`."
            )


def _same_bits(first: Tensor, second: Tensor) -> bool:
    return not len(first) or torch.equal(first.to(second.device).view(torch.uint8), second.view(torch.uint8))
