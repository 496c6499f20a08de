"""Reads a checkpoint's pickle with torch's restricted unpickler, leaving the tensors in the file."""

import inspect
import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import _weights_only_unpickler
from torch._tensor import _rebuild_from_type_v2
from torch._utils import _rebuild_tensor_v2, _rebuild_tensor_v3, _validate_loaded_sparse_tensors

from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.storages import Storage
from lightning_zero.checkpoint.stored_tensor import StoredTensor

# An expanded tensor is rightly larger than its storage, but copying one must not exhaust memory.
_LARGEST_EXPANSION = 1 << 30


def _stored_tensor(found: tuple[Storage, torch.dtype, bool], offset: int, shape: Any, strides: Any, *rest: Any) -> Any:
    (storage, dtype, may_wait), (requires_grad, _hooks, *extras) = found, rest
    if extras and isinstance(extras[0], torch.dtype):
        dtype, *extras = extras
    numel = math.prod(shape)
    reach = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if numel else 0
    if (
        min((offset, *shape, *strides)) < 0
        or reach * dtype.itemsize > storage.nbytes
        or numel * dtype.itemsize > storage.nbytes + _LARGEST_EXPANSION
    ):
        raise ValueError(f"a tensor of shape {tuple(shape)} does not fit its {storage.nbytes} bytes")
    if may_wait and not requires_grad and not any(extras):
        return StoredTensor(storage, dtype, shape, strides, offset)
    untyped = storage.load().untyped_storage()
    return _rebuild_tensor_v2(_typed(untyped, dtype), offset, shape, strides, requires_grad, OrderedDict(), *extras)


def _detached_tensor(typed: Any, offset: int, shape: Any, strides: Any, _requires_grad: bool, *rest: Any) -> Any:
    return _stored_tensor(typed, offset, shape, strides, False, *rest)


def _without_attributes(_rebuild: Any, _kind: type, arguments: tuple[Any, ...], _attributes: Any) -> Any:
    return _detached_tensor(*arguments)


def _typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class _LazyTensors:
    """Both unpicklers keep what encloses the current value in `metastack`, which shows who will get a storage."""

    metastack: list[list[Any]]
    storages: Mapping[str, Storage]
    stand_ins: Mapping[str, Any]
    detach: bool

    def persistent_load(self, reference: Any) -> Any:
        _, kind, key, _location, _numel = reference
        storage = self.storages[key]
        dtype = torch.uint8 if kind is torch.UntypedStorage else getattr(kind, "_dtype", None) or kind.dtype
        *outer, user = [None, *(each for frame in self.metastack for each in frame[-3:])]
        if user is _rebuild_tensor_v2 or user is _rebuild_tensor_v3:
            self.metastack[-1][-1] = _detached_tensor if self.detach else _stored_tensor
            # A tensor that goes into another call, as a parameter's or a sparse tensor's values do, is read now.
            return storage, dtype, not any(map(inspect.isfunction, outer))
        if self.detach and user is torch.Tensor and outer[-2] is _rebuild_from_type_v2:
            self.metastack[-2][-1] = _without_attributes
            return storage, dtype, not any(map(inspect.isfunction, outer[:-2]))
        return _typed(storage.load().untyped_storage(), dtype)


class _Trusting(_LazyTensors, pickle._Unpickler):  # type: ignore[misc]
    def find_class(self, module: str, name: str) -> Any:
        return self.stand_ins.get(f"{module}.{name}") or super().find_class(module, name)


class _Restricted(_LazyTensors, _weights_only_unpickler.Unpickler):
    def __init__(self, file: io.BytesIO, *, encoding: str) -> None:
        super().__init__(file, encoding=encoding)
        self._file, self.read = file, self._read

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        # torch allows these calls, and their arguments can be sizes.
        if data in (pickle.REDUCE, pickle.NEWOBJ) and len(self.stack) > 1 and type(self.stack[-1]) is tuple:
            function, arguments = self.stack[-2:]
            allocates = isinstance(function, type) and function.__name__.endswith(("bytearray", "Tensor", "Storage"))
            if allocates and any(isinstance(argument, int | torch.Size) for argument in arguments):
                raise ValueError(f"it asks for a {function.__name__} that it holds no data for")
        return data


def unpickle(
    data: bytes,
    storages: Mapping[str, Storage],
    weights_only: bool,
    path: str,
    stand_ins: Mapping[str, Any] | None = None,
    detach: bool = False,
) -> Any:
    """`stand_ins` replace classes, by full name. `detach` drops tensors' `requires_grad` and attributes."""
    unpickler = (_Restricted if weights_only else _Trusting)(io.BytesIO(data), encoding="utf-8")
    unpickler.storages, unpickler.stand_ins, unpickler.detach = storages, stand_ins or {}, detach
    allowed: list[Any] = [_stored_tensor, _detached_tensor, _without_attributes]
    allowed += [(each, name) for name, each in unpickler.stand_ins.items()]
    try:
        with torch.serialization.safe_globals(allowed):
            return unpickler.load()
    except pickle.UnpicklingError as error:
        if not weights_only:
            raise
        raise untrusted(path, error) from error
    finally:
        _validate_loaded_sparse_tensors()


def untrusted(path: str, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"{path} holds an object that cannot be loaded without running pickled code. If you trust the file, pass "
        f"weights_only=False. {error}"
    )
