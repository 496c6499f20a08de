"""How `torch.compile` sees a sharded tensor: as a handle, from which the graph gathers each weight where it is used.

A compiled backward gathers again, so no compiled region holds all its weights.
"""

import itertools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_zero import torch_internals as internals
from lightning_zero.runtime.device import HOST, allocate
from lightning_zero.sharding import rules, writes
from lightning_zero.sharding.operands import call_with
from lightning_zero.sharding.shard import Source
from lightning_zero.sharding.tensor import HANDLE, ShardedTensor, Window, extent, wrap

_sources: "weakref.WeakValueDictionary[int, Source]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class _Description(NamedTuple):
    """Nothing here tells one weight from another of its kind, so that blocks share their compiled code."""

    offset: int
    dtype: torch.dtype
    device: torch.device


@torch.library.custom_op("lightning_zero::gather", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _gather(
    handle: Tensor, start: int, numel: int, dtype: torch.dtype, cast: torch.dtype, device: torch.device
) -> Tensor:
    """A range of the whole, seen as `dtype` and converted to `cast`. It is a copy: compiled code overwrites it."""
    source, window = _sources[int(handle)], Window((numel,), (1,), start, dtype, True)
    if cast in rules.HALF and source.is_shard and dtype is source.dtype:
        source, window = Source(source.shard, cast), window._replace(dtype=cast)
    return wrap(source, window, device).borrow().to(cast, copy=True)


@_gather.register_fake
def _(handle: Tensor, start: int, numel: int, dtype: torch.dtype, cast: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(numel, dtype=cast, device=device)


def _unflatten(inner: dict[str, Tensor], description: _Description, shape: Any, stride: Any) -> Tensor:
    handle, (offset, dtype, device) = inner[HANDLE], description
    if type(handle) is Tensor and not handle.is_meta:  # a compiled graph has returned a view of a weight
        window = Window.of(torch.empty_strided(shape, stride, dtype=dtype, device="meta"), offset)
        return wrap(_sources[int(handle)], window, device)
    # The compiler wants its stand-in to have the same class. Torch looks for the dispatcher on the object.
    tensor = internals.make_wrapper(ShardedTensor, shape, stride, offset, None, dtype, torch.strided, device)
    vars(tensor).update({HANDLE: handle}, _zero_traced=description, __torch_dispatch__=_trace)
    return tensor


def _flatten(tensor: ShardedTensor) -> tuple[list[str], _Description]:
    traced = vars(tensor).get("_zero_traced")
    return [HANDLE], traced or _Description(tensor.window.offset, tensor.dtype, tensor.device)


def _gathered(tensor: Any, cast: torch.dtype | None = None) -> Tensor:
    if type(tensor) is not ShardedTensor:
        return tensor
    offset, dtype, device = _flatten(tensor)[1]
    flat = _gather(vars(tensor)[HANDLE], offset, extent(tensor), dtype, cast or dtype, device)
    internals.recompute_in_backward(torch.ops.lightning_zero.gather.default)
    return flat.as_strided(tensor.shape, tensor.stride())


def _view(op: internals.Op, args: Any, kwargs: Any) -> Any:
    """The empty tensor only works out shapes, and nothing of it is left in the graph."""
    base, (offset, dtype, device) = args[0], _flatten(args[0])[1]
    empty = vars(base)[HANDLE].new_empty(offset + extent(base), dtype=dtype, device=device)
    views = op(empty.as_strided(base.shape, base.stride(), offset), *args[1:], **kwargs)

    def stand_in(view: Tensor) -> Tensor:
        description = _Description(view.storage_offset(), view.dtype, device)  # type: ignore[arg-type]
        return _unflatten(vars(base), description, view.shape, view.stride())

    result = stand_in(views) if isinstance(views, Tensor) else [stand_in(each) for each in views]
    return internals.as_view_result(op, args, kwargs, result)


def _trace(op: internals.Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs, rule = kwargs or {}, ShardedTensor.rules[op]
    if decomposed := internals.decomposition(op):
        return decomposed(*args, **kwargs)
    if any(type(each) is ShardedTensor for each in writes.written(op, args, kwargs)):
        raise internals.graph_break(op)
    if rule is rules.view and type(args[0]) is ShardedTensor:
        return _view(op, args, kwargs)
    # A cast of its own would be saved for backward.
    if rule is rules.to_copy and list(kwargs) == ["dtype"] and args[0].is_contiguous():
        return _gathered(args[0], kwargs["dtype"])
    return call_with(_gathered, op, args, kwargs)


class _Handle:
    """Made on first use. It keeps the source alive, since backward may be the last to hold it."""

    def __get__(self, tensor: ShardedTensor | None, kind: type) -> Any:
        if tensor is None:
            return self
        _sources[number := next(_numbers)] = tensor.source
        handle = vars(tensor)[HANDLE] = allocate(1, torch.int64, HOST).fill_(number)
        vars(handle)["source"] = tensor.source
        return handle


class _ForTheCompiler:
    """Hides the protocol from others: `Module.to` would replace each parameter, and savers would see only handles."""

    def __get__(self, tensor: Tensor | None, kind: type) -> Any:
        if tensor is None or "_zero_traced" in vars(tensor) or internals.compiler_is_asking():
            return _unflatten
        raise AttributeError("__tensor_unflatten__")


ShardedTensor.__tensor_flatten__ = _flatten  # type: ignore[attr-defined]
ShardedTensor.__tensor_unflatten__ = _ForTheCompiler()  # type: ignore[attr-defined]
setattr(ShardedTensor, HANDLE, _Handle())
