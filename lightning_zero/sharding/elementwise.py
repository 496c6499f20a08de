"""Operators whose result at each position depends on that position alone, and so can run on slices."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_zero.sharding.operands import Args, Kwargs, call_with, tensors_in
from lightning_zero.sharding.shard import Shard, Source
from lightning_zero.sharding.tensor import ShardedTensor, wrap
from lightning_zero.torch_internals import Op

aten = torch.ops.aten
FOREACH_REDUCTIONS = {aten._foreach_norm, aten._foreach_max, getattr(aten, "_foreach_powsum", None)}
_UNTAGGED = {aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_, aten.lerp_, aten.lerp}
_FUSED_OPTIMIZERS = {aten._fused_adam_, aten._fused_adamw_, aten._fused_sgd_, aten._fused_adagrad_}


@functools.cache
def works_on_lists(op: Op) -> bool:
    packet = op.overloadpacket
    return packet in _FUSED_OPTIMIZERS or (packet.__name__.startswith("_foreach_") and packet not in FOREACH_REDUCTIONS)


@functools.cache
def is_elementwise(op: Op) -> bool:
    if works_on_lists(op):
        return "_mm" not in op.overloadpacket.__name__
    return torch.Tag.pointwise in op.tags or op.overloadpacket in _UNTAGGED


def rows(op: Op, args: Args) -> list[Args]:
    """The arguments of a list operator, as one call for each position in its lists."""
    if not works_on_lists(op):
        return [args]
    count = len(args[0])
    return [tuple([each[i]] if type(each) is list and each else each for each in args) for i in range(count)]


def keeps_layout(tensor: ShardedTensor, kwargs: Kwargs) -> bool:
    memory_format, device = kwargs.get("memory_format"), kwargs.get("device")
    return (
        (memory_format in (None, torch.preserve_format) or tensor.is_contiguous(memory_format=memory_format))
        and device in (None, tensor.device)
        and not kwargs.get("pin_memory")
    )


def lines_up(lead: ShardedTensor, operands: Sequence[Tensor], cut_plain: bool) -> bool:
    """Whether this rank has each operand's values for its slice of `lead`."""
    for operand in operands:
        if type(operand) is not ShardedTensor:
            if operand.ndim and not (cut_plain and operand.layout is torch.strided and _broadcasts(operand, lead)):
                return False
        elif not (operand.covers_shard() and lead.window.orders_like(operand.window)):
            return False
    return True


def _broadcasts(operand: Tensor, lead: Tensor) -> bool:
    sizes = zip(reversed(operand.shape), reversed(lead.shape), strict=False)
    return operand.ndim <= lead.ndim and all(size in (1, wanted) for size, wanted in sizes)


def on_slices(op: Op, args: Args, kwargs: Kwargs, lead: ShardedTensor, written: Sequence[Tensor] = ()) -> Any:
    """Runs `op` where `lead`'s slice is. Slices that live elsewhere travel there, and back if they are written."""
    edited = {id(tensor): tensor.shard.edit() if type(tensor) is ShardedTensor else tensor for tensor in written}
    leading = edited.get(id(lead))
    leading = lead.shard.read() if leading is None else leading
    moved = {key: local.to(leading.device) for key, local in edited.items()}

    def local(tensor: Tensor) -> Tensor:
        if id(tensor) in moved:
            return moved[id(tensor)]
        if tensor is lead:
            return leading
        if type(tensor) is ShardedTensor:
            return tensor.shard.read().to(leading.device)
        if tensor.ndim:
            return lead.shard.cut(lead.window.flatten(tensor)).to(leading.device)
        return tensor.to(leading.device) if tensor.device.type != "cpu" or works_on_lists(op) else tensor

    result = call_with(local, op, args, kwargs)
    for key, target in edited.items():
        if moved[key] is not target:
            target.copy_(moved[key])
    return result


def out_of_place(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """The sharded result, or None if the ranks are not in lockstep or the operands do not line up."""
    first = next(each for each in tensors_in((*args, *kwargs.values())) if type(each) is ShardedTensor)
    if not first.shard.world.in_lockstep or not keeps_layout(first, kwargs):
        return None
    kwargs = {name: value for name, value in kwargs.items() if name not in ("memory_format", "device")}
    calls = []
    for row in rows(op, args):
        operands = list(tensors_in((*row, *kwargs.values())))
        lead = next((each for each in operands if type(each) is ShardedTensor), None)
        if lead is None or not lines_up(lead, operands, cut_plain=False):
            return None
        calls.append((row, lead))
    results = []
    for row, lead in calls:
        (local,) = tensors_in([on_slices(op, row, kwargs, lead)])
        shard = Shard(lead.shard.world, lead.shard.numel, local.dtype, local)
        results.append(wrap(Source(shard), lead.window._replace(dtype=local.dtype), lead.device))
    return results if works_on_lists(op) else results[0]
