"""Operators that change a sharded tensor.

When every rank makes the same elementwise write, each changes its own slice. Otherwise the operator runs on a gathered
copy and rank 0's result counts, as it does in a DDP checkpoint.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from lightning_zero import torch_internals as internals
from lightning_zero.runtime.device import allocate
from lightning_zero.sharding import elementwise
from lightning_zero.sharding.operands import Args, Kwargs, call_with, tensors_in
from lightning_zero.sharding.shard import Source
from lightning_zero.sharding.tensor import ShardedTensor
from lightning_zero.torch_internals import Op

aten = torch.ops.aten
_OVERWRITES = {aten.normal_, aten.uniform_, aten.fill_, aten.zero_, aten.copy_, aten._foreach_copy_}
# In training they update their running statistics without saying so.
BATCH_NORMS = {aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default}


@functools.cache
def _written_arguments(op: Op) -> list[tuple[int, str]]:
    arguments = list(enumerate(internals.schema(op).arguments))
    if op.namespace == "c10d":  # these write to their first argument without saying so
        return [] if op.overloadpacket.__name__ == "send" else [(0, arguments[0][1].name)]
    return [
        (index, each.name)
        for index, each in arguments
        if (each.alias_info and each.alias_info.is_write) or (op in BATCH_NORMS and each.name.startswith("running_"))
    ]


def written(op: Op, args: Args, kwargs: Kwargs) -> list[Tensor]:
    return list(tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in _written_arguments(op)))


def _is_shard(tensor: Tensor) -> bool:
    """Whether writing to `tensor` writes to a shard. A cast is a copy, so it becomes one now."""
    if type(tensor) is not ShardedTensor:
        return False
    if not tensor.source.is_shard:
        tensor.source.freeze(tensor.device)
    return tensor.source.is_shard


def _label(op: Op, args: Args, kwargs: Kwargs) -> str:
    """Equal on ranks that make the same write."""

    def name(value: Any) -> Any:
        if type(value) is ShardedTensor:
            return f"shard {value.shard.id}"
        if isinstance(value, Tensor):
            return value.item() if value.ndim == 0 else "tensor"
        return [name(each) for each in value] if isinstance(value, list | tuple) else value

    return f"{op.overloadpacket.__name__}{name([*args, *kwargs.values()])}"


def write(op: Op, args: Args, kwargs: Kwargs) -> Any:
    rows = elementwise.rows(op, args)
    if not (elementwise.is_elementwise(op) and _write_slices(op, args, kwargs, rows)):
        for row in rows:
            result = _write_whole(op, row, kwargs)
        if not elementwise.works_on_lists(op):
            return result
    return written(op, args, kwargs)[0] if internals.schema(op).returns else None


def _write_slices(op: Op, args: Args, kwargs: Kwargs, rows: list[Args]) -> bool:
    calls = []
    for row in rows:
        changed = written(op, row, kwargs)
        lead: Any = changed[0]
        if not _is_shard(lead) or any(each.ndim and not _is_shard(each) for each in changed):
            return False
        if "out" in kwargs and not lead.ndim:  # scalar operands would resize the slice
            return False
        world = lead.shard.world
        # A plain operand may differ between ranks, unless they have promised otherwise.
        trusted = world.in_lockstep or world.size == 1
        if not elementwise.lines_up(lead, list(tensors_in((*row, *kwargs.values()))), cut_plain=trusted):
            return False
        calls.append((row, lead, changed))
    with world.writing("" if trusted else _label(op, args, kwargs)) as together:
        for row, lead, changed in calls if together else ():
            elementwise.on_slices(op, row, kwargs, lead, changed)
    return together


def _write_whole(op: Op, args: Args, kwargs: Kwargs) -> Any:
    targets: Any = [each for each in written(op, args, kwargs) if _is_shard(each)]
    overwrites = op.overloadpacket in _OVERWRITES and all(each.covers_shard() for each in targets)
    wholes: dict[Source, Tensor] = {}
    for target in targets:
        if overwrites:
            wholes[target.source] = allocate(target.shard.numel, target.dtype, target.device)
        elif target.source not in wholes:
            wholes[target.source] = target.source.copy_of_whole(target.device)
    originals: dict[int, Tensor] = {}

    def plain(tensor: Tensor) -> Tensor:
        if type(tensor) is not ShardedTensor:
            return tensor
        is_target = tensor.source in wholes and (not overwrites or tensor is targets[0])
        opened.append(tensor.window.on(wholes[tensor.source]) if is_target else tensor.borrow())
        originals[id(opened[-1])] = tensor
        return opened[-1]

    opened: list[Tensor] = []
    result = call_with(plain, op, args, kwargs)
    if op.namespace == "c10d" and (work := result[-1] if isinstance(result, tuple) else result) is not None:
        work.wait()
    for source, whole in wholes.items():
        shard = source.shard
        # In a step, ranks may each change their own part of a weight, as `Embedding(max_norm=...)` does.
        merge = shard.world.computing and not overwrites
        shard.assign(whole, f"{op.overloadpacket.__name__} on shard {shard.id}", merge)
    if isinstance(result, tuple):
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)
