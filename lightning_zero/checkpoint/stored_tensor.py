"""A tensor that is still in its checkpoint.

Its first use turns the object into an ordinary tensor. A copy from it does not, and reads only what the target needs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_zero.checkpoint.storages import BLOCK, Storage, view_bytes
from lightning_zero.sharding.tensor import ShardedTensor
from lightning_zero.torch_internals import make_wrapper, swap_contents

_PROPERTIES = "shape", "dtype", "ndim", "layout", "requires_grad", "is_cuda", "is_sparse", "nbytes", "itemsize"
_METHODS = "size", "dim", "numel", "stride", "storage_offset", "element_size", "is_contiguous", "__len__"
_NEED_NO_DATA = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
    *(Tensor.is_floating_point, Tensor.is_complex, torch.is_floating_point),
}


class StoredTensor(Tensor):
    """Strides and the offset count elements of `source`, as they do for an ordinary tensor and its storage."""

    source: Storage
    # Underneath it is a meta tensor, so that C++ code which skips `__torch_function__` raises and does not crash.
    device, is_cpu, is_meta = torch.device("cpu"), True, False

    @staticmethod
    def __new__(
        cls: Any,
        source: Storage,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> "StoredTensor":
        strides = torch.empty(shape, device="meta").stride() if strides is None else strides
        tensor = make_wrapper(cls, shape, strides, offset, dtype=dtype, device="meta")
        tensor.source = source
        return tensor

    def _view(self, data: Tensor) -> Tensor:
        plain = torch.empty(0, dtype=self.dtype, device="cpu")
        return plain.set_(data.untyped_storage(), self.storage_offset(), self.shape, self.stride())

    def load(self) -> Tensor:
        """Turns this object into an ordinary tensor, and returns it."""
        plain = self._view(self.source.load())
        del self.source
        swap_contents(self, plain)
        return self

    def read(self, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of a dense tensor, in memory order. Nothing is kept."""
        flat = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        self.read_into(flat, start)
        return flat

    def read_whole(self) -> Tensor:
        """An ordinary tensor with the same values. Nothing is kept."""
        return self._view(self.source.read(0, self.source.nbytes))

    def read_into(self, flat: Tensor, start: int) -> None:
        """Fills `flat`, of any dtype and on any device, with the elements from `start` on, in memory order."""
        if flat.dtype == self.dtype and flat.is_cpu and type(flat) is Tensor:
            self.source.fill(view_bytes(flat), (int(self.storage_offset()) + start) * self.itemsize)
            return
        step = BLOCK // self.itemsize
        for done in range(0, flat.numel(), step):
            flat[done : done + step].copy_(self.read(start + done, start + min(done + step, flat.numel())))

    def _copy_to(self, target: Tensor) -> Tensor:
        if (
            isinstance(target, ShardedTensor)
            and target.shard.world.in_lockstep
            and target.covers_shard()
            and target.window.orders_like(self)
        ):
            self.read_into(target.shard.edit(), target.shard.span[0])
            return target
        # Reading a shared storage afresh for each of its views would take quadratic time.
        is_alone = self.nbytes >= self.source.nbytes
        return target.copy_(self.read_whole() if is_alone else self.load())

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_DATA:
            return super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.copy_ and len(args) > 1 and not isinstance(args[0], cls):
            return args[1]._copy_to(args[0])
        return func(*loaded(args), **loaded(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = apply_to_collection((args, kwargs or {}), cls, lambda each: each._view(each.source.load()))
        return func(*args, **kwargs)


def loaded(value: Any) -> Any:
    """Turns the stored tensors in nested lists, tuples and dictionaries into ordinary ones, and returns `value`."""
    waiting, seen = [value], set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, StoredTensor):
            each.load()
        elif isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            waiting += each.values() if isinstance(each, dict) else each
    return value


class DataAssignment(TorchFunctionMode):
    """Lets `tensor.data = stored` work in user hooks. torch asks only the left side whether it is special."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) == "__set__":
            loaded(args)
        return func(*args, **kwargs or {})
