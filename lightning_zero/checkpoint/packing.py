"""Turns a checkpoint's dictionary into the pickle that `torch.save` would write, and the list of its storages."""

import io
import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_zero.checkpoint.storages import Storage
from lightning_zero.checkpoint.stored_tensor import StoredTensor
from lightning_zero.sharding.tensor import ShardedTensor

if TYPE_CHECKING:
    from lightning_zero.sharding.shard import Shard


@dataclass
class Packed:
    """Storage `i` has the key `str(i)` in the pickle. A `Tensor` holds the bytes of an ordinary storage."""

    pickle: bytes
    storages: "list[Tensor | Storage | Shard]"


@dataclass
class _Reference:
    content: "Storage | Shard"
    nbytes: int
    like: Any


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: list[Tensor | Storage | Shard] = []
        self._keys: dict[int, str] = {}
        self._alive: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        content: Storage | Shard
        if isinstance(value, ShardedTensor) and value.covers_shard():
            content, nbytes, offset = value.shard, value.shard.numel * value.dtype.itemsize, 0
        elif isinstance(value, ShardedTensor):
            return value.whole().detach().__reduce_ex__(2)
        elif isinstance(value, StoredTensor) and value.source.loaded is None:
            content, nbytes, offset = value.source, value.source.nbytes, int(value.storage_offset())
        else:
            return NotImplemented
        # torch chooses the rebuild function and the storage class by dtype.
        rebuild, (like, _, _, _, *rest) = torch.empty(0, dtype=value.dtype, device="cpu").__reduce_ex__(2)  # type: ignore[misc,str-unpack]
        return rebuild, (_Reference(content, nbytes, like), offset, tuple(value.shape), value.stride(), *rest)

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, _Reference):
            return self._refer(value.content, value.content, value.nbytes, value.like)
        if isinstance(value, torch.TypedStorage | torch.UntypedStorage):
            untyped = value._untyped_storage if isinstance(value, torch.TypedStorage) else value
            content = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
            return self._refer(untyped, content, untyped.nbytes(), value)
        return None

    def _refer(self, identity: Any, content: "Tensor | Storage | Shard", nbytes: int, like: Any) -> tuple[Any, ...]:
        if id(identity) not in self._keys:
            self._keys[id(identity)] = str(len(self.storages))
            self.storages.append(content)
            self._alive.append(identity)
        if isinstance(like, torch.TypedStorage):
            kind, numel = getattr(torch, like._pickle_storage_type()), nbytes // like.dtype.itemsize
        else:
            kind, numel = torch.UntypedStorage, nbytes
        return "storage", kind, self._keys[id(identity)], "cpu", numel


def pack(checkpoint: Any) -> Packed:
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(checkpoint)
    return Packed(file.getvalue(), packer.storages)
