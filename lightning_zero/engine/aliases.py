"""Tensors that share memory with a parameter. A shard has one owner, so such parameters stay whole on every rank."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from lightning_zero import torch_internals as internals
from lightning_zero.sharding.shard import Source
from lightning_zero.sharding.tensor import ShardedTensor, Window, become, extent, wrap


def tied_by_assignment(parameters: Iterable[Tensor]) -> list[tuple[ShardedTensor, Source]]:
    """`a.data = b.data` only copies, as it is mostly half of a swap. If it lasts, it has tied `a` to `b`'s source."""
    sharded = [each for each in parameters if isinstance(each, ShardedTensor)]
    owned = {each.source for each in sharded}
    donors = ((each, each.source.donor()) for each in sharded if each.source.donor is not None)
    return [(each, donor) for each, donor in donors if donor is not None and donor in owned]


def undo_misfits(parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
    """Buffers, and parameters that are part of a shard or share one, become plain with their aliasing intact."""
    for parameter, donor in tied_by_assignment(parameters):
        become(parameter, wrap(donor, parameter.window, parameter.device))
    users = defaultdict(list)
    for tensor in {id(each): each for each in (*parameters, *buffers)}.values():
        if isinstance(tensor, ShardedTensor):
            users[tensor.source].append(tensor)
    for source, (first, *others) in users.items():
        if others or not (isinstance(first, nn.Parameter) and first.covers_shard()):
            source.freeze(first.device)
            for tensor in (first, *others):
                become(tensor, tensor.borrow())


def _has_memory(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and tensor.numel() > 0
    )


def _addresses(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + extent(tensor) * tensor.itemsize


def overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """The ids of the plain tensors whose memory overlaps another's."""
    found, reach, furthest = set(), 0, 0
    for start, stop, key in sorted({(*_addresses(each), id(each)) for each in tensors if _has_memory(each)}):
        if start < reach:
            found |= {key, furthest}
        if stop > reach:
            reach, furthest = stop, key
    return found


def plain_views(parameters: Iterable[Tensor], device: torch.device) -> dict[int, list[Tensor]]:
    """The tensors that share a plain parameter's memory on `device`, by the address of their storage.

    They may be anywhere, as a kept `state_dict()` is, so the collector is asked, but only if there are any.
    """
    plain = (each for each in parameters if _has_memory(each) and each.device == device)
    found: dict[int, list[Tensor]] = {
        each.untyped_storage().data_ptr(): [] for each in plain if internals.storage_users(each) > 1
    }
    for each in gc.get_objects() if found else ():
        if type(each) is Tensor and _has_memory(each) and each.device == device and each.is_leaf:
            with suppress(RuntimeError):  # the tensors of `torch.func` have no storage
                found.get(each.untyped_storage().data_ptr(), []).append(each)
    return found


def redirect(views: Iterable[Tensor], old: Tensor, parameter: ShardedTensor) -> None:
    """Has the views into `old`, which were the parameter's values before it was sharded, look at the shard."""
    for view in views:
        if _has_memory(view) and _has_memory(old) and view.dtype is old.dtype and internals.is_dense(old):
            (start, stop), (first, last) = _addresses(view), _addresses(old)
            if first <= start and stop <= last:
                become(view, wrap(parameter.source, Window.of(view, (start - first) // old.itemsize), parameter.device))
