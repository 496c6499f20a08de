"""Memory for callers that take a weight's address. They never say when they are done, so it lasts until a write."""

import weakref
from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero.runtime.world import World
from lightning_zero.sharding.shard import Source


class _Copy(NamedTuple):
    whole: Tensor
    original: Tensor  # this rank's part of it, to notice writes by


_copies: "weakref.WeakKeyDictionary[Source, _Copy]" = weakref.WeakKeyDictionary()
# A kernel's launch takes all its pointers before it reads any. Holding every one would hold the whole model.
_latest: deque[Tensor] = deque(maxlen=8)


def lasting_copy(source: Source, device: torch.device) -> Tensor:
    """The flat whole, at the same address for every tensor that shares `source`."""
    if source.frozen is not None:
        return source.frozen
    shard, earlier = source.shard, _copies.get(source)
    if shard.world.computing:
        return held(shard.world, source.copy_of_whole(device))
    if earlier is None or earlier.whole.device != device:
        whole = source.copy_of_whole(device)
    elif source.is_weight and not shard.world.in_lockstep:
        return earlier.whole
    else:  # gradients change, and so does anything in lockstep, with no warning
        _require_unchanged(source, earlier)
        whole = earlier.whole.copy_(source.copy_of_whole(device))
    _copies[source] = _Copy(whole, shard.cut(whole).clone())
    _expire_before_write(shard.world)
    return whole


def held(world: World, whole: Tensor) -> Tensor:
    """Keeps memory that was lent inside a step from being reused straight away."""
    if not any(each.data_ptr() == whole.data_ptr() for each in _latest):
        _latest.append(whole)
        _expire_before_write(world)
    return whole


def _expire_before_write(world: World) -> None:
    if _expire not in world.before_write:
        world.before_write.append(_expire)


def release() -> None:
    _latest.clear()
    _copies.clear()


def _expire() -> None:
    copies = list(_copies.items())
    release()
    for source, copy in copies:
        _require_unchanged(source, copy)


def _require_unchanged(source: Source, copy: _Copy) -> None:
    part = source.shard.cut(copy.whole)
    if len(part) and not torch.equal(part.view(torch.uint8), copy.original.view(torch.uint8)):
        raise RuntimeError(
            "A sharded tensor was changed through a raw pointer, which reaches only a copy of it. "
            "Make that change inside `with lightning_zero.gathered(module):`."
        )
