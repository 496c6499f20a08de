"""A tensor that is still in its checkpoint. Any use loads it, except for a copy, which reads only what it needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from lightning_zero.checkpoint.storages import BLOCK, Storage, view_bytes
from lightning_zero.runtime.world import current_world
from lightning_zero.sharding.tensor import ShardedTensor

_PROPERTIES = "shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_meta", "is_cuda", "is_sparse"
_METHODS = "size", "dim", "numel", "stride", "storage_offset", "element_size", "is_floating_point", "is_contiguous"
_NEED_NO_DATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "nbytes", "itemsize")),
    *(getattr(Tensor, name) for name in (*_METHODS, "is_complex", "__len__")),
    torch.is_floating_point,
}


class StoredTensor(Tensor):
    """Strides and the offset count elements of `source`, as they do for an ordinary tensor and its storage."""

    source: Storage
    _loaded: Tensor | None

    @staticmethod
    def __new__(
        cls: Any,
        source: Storage,
        dtype: torch.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        offset: int = 0,
    ) -> "StoredTensor":
        tensor = Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device="cpu")
        tensor.source, tensor._loaded = source, None
        return tensor  # type: ignore[return-value]

    @property
    def is_lazy(self) -> bool:
        return self._loaded is None

    def load(self) -> Tensor:
        """The ordinary tensor that this one stands for from now on."""
        if self._loaded is None:
            self._loaded = torch.empty(0, dtype=self.dtype, device="cpu").set_(
                self.source.load().untyped_storage(), self.storage_offset(), self.shape, self.stride()
            )
        return self._loaded

    def read(self, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of a dense tensor, in memory order. Nothing is kept."""
        flat = torch.empty(stop - start, dtype=self.dtype, device="cpu")
        self.read_into(flat, start)
        return flat

    def read_into(self, flat: Tensor, start: int) -> None:
        """Fills `flat`, of any dtype and on any device, with the elements from `start` on, in memory order."""
        if flat.dtype == self.dtype and flat.is_cpu and type(flat) is Tensor:
            self.source.fill(view_bytes(flat), (self.storage_offset() + start) * self.itemsize)
            return
        step = BLOCK // self.itemsize
        for done in range(0, flat.numel(), step):
            flat[done : done + step].copy_(self.read(start + done, start + min(done + step, flat.numel())))

    def _streams_to(self, target: Tensor) -> bool:
        if not self.is_lazy or target.shape != self.shape or target.layout != torch.strided:
            return False
        axes = zip(self.shape, self.stride(), target.stride(), strict=True)
        return all(size == 1 or ours == theirs for size, ours, theirs in axes)

    def copy_to(self, target: Tensor) -> None:
        is_whole_shard = isinstance(target, ShardedTensor) and target.covers_shard()
        if is_whole_shard and current_world().in_lockstep and self._streams_to(target):
            self.read_into(target.shard.edit(), target.shard.span[0])  # type: ignore[attr-defined]
        elif self.is_lazy and self.source.loaded is None:
            whole = self.source.read(0, self.source.nbytes).untyped_storage()
            plain = torch.empty(0, dtype=self.dtype, device="cpu")
            target.copy_(plain.set_(whole, self.storage_offset(), self.shape, self.stride()))
        else:
            target.copy_(self.load())

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEED_NO_DATA and args[0].is_lazy:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func is Tensor.copy_ and len(args) > 1 and not isinstance(args[0], cls):
            args[1].copy_to(args[0])
            return args[0]
        return func(*loaded(args), **loaded(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.copy_.default and not isinstance(args[0], cls):
            args[1].copy_to(args[0])
            return args[0]
        return func(*loaded(args), **loaded(kwargs or {}))


def loaded(value: Any) -> Any:
    """`value` with ordinary tensors in the place of stored ones."""
    return apply_to_collection(value, StoredTensor, StoredTensor.load, allow_frozen=True)
