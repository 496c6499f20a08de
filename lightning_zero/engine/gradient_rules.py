"""The operators behind `clip_grad_norm_` and `GradScaler`, at the cost of one call for all gradients."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_zero.engine.gradients import Factor, Gradients, Ledger
from lightning_zero.sharding.operands import Args, Kwargs
from lightning_zero.sharding.rules import shortcut
from lightning_zero.sharding.tensor import ShardedTensor
from lightning_zero.torch_internals import Op

aten = torch.ops.aten


def _locate(tensors: Sequence[Tensor]) -> tuple[Ledger, list[int]] | None:
    """The ledger and its rows, if the tensors are all whole gradients of one engine."""
    ledger, rows = None, []
    for tensor in tensors:
        if type(tensor) is not ShardedTensor:
            return None
        shard = tensor.shard
        home = shard.home
        if type(home) is not Gradients or not tensor.covers_shard() or ledger not in (None, home.ledger):
            return None
        ledger = home.ledger
        rows.append(home.first_row + shard.index)
    return None if ledger is None else (ledger, rows)


@shortcut(aten._foreach_norm.Scalar)
def _norms(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensors, order = args[0], args[1] if len(args) > 1 else 2
    if order != 2 or len(args) > 2 or kwargs or len({each.dtype for each in tensors}) > 1:
        return NotImplemented
    found = _locate(tensors)
    return found[0].norms(found[1], tensors[0].dtype) if found else NotImplemented


@shortcut(aten.linalg_vector_norm.default, aten.norm.Scalar)
def _norm(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if any(args[2:]) or any(kwargs.values()):
        return NotImplemented
    norms = _norms(op, ([args[0]], *args[1:2]), {})
    return norms if norms is NotImplemented else norms[0]


@shortcut(aten._foreach_mul_.Tensor, aten._foreach_mul_.Scalar)
def _multiply(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensors, factor = args
    found = _locate(tensors)
    if not found or type(factor) in (ShardedTensor, complex) or len(set(found[1])) < len(tensors):
        return NotImplemented
    members: dict[Gradients, set[int]] = defaultdict(set)
    for tensor in tensors:
        members[tensor.shard.home].add(tensor.shard.index)
    for slab, indices in members.items():
        others = (i for i in range(len(slab.unit.parameters)) if i not in indices)
        if any(slab.is_in_use(i) for i in others):
            return NotImplemented
    world = tensors[0].shard.world
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    factor = Factor(torch.as_tensor(factor, dtype=wide, device=tensors[0].device).reshape(()).clone())
    label = f"{len(tensors)} gradients times {factor.value}" if world.size > 1 else ""
    with world.writing(label, changes_weights=False) as together:
        if not together:
            return NotImplemented
        products: dict[Factor | None, Factor] = {None: factor}
        for slab in members:
            if slab.factor is not None and slab.factor not in products:
                products[slab.factor] = Factor(slab.factor.tensor * factor.tensor)
            slab.factor = products[slab.factor]
    return None


@shortcut(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(op: Op, args: Args, kwargs: Kwargs) -> Any:
    tensors, found_inf, inverse_scale = args
    sharded: list[Tensor] = [each for each in tensors if type(each) is ShardedTensor]
    if not (found := _locate(sharded)):
        return NotImplemented
    found_inf.masked_fill_(found[0].any_non_finite(found[1]), 1.0)
    torch._foreach_mul_(sharded, inverse_scale.reshape(()))
    if plain := [each for each in tensors if type(each) is not ShardedTensor]:
        op(plain, found_inf, inverse_scale)
    return None
