"""Storages that are put together from other tensors as they are read."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_zero.checkpoint.storages import Storage
from lightning_zero.checkpoint.stored_tensor import StoredTensor


class Elements(Storage):
    """A tensor's elements in row-major order, converted to `dtype`."""

    def __init__(self, tensor: Tensor, dtype: torch.dtype | None = None) -> None:
        self.tensor, self.dtype = tensor, dtype or tensor.dtype
        super().__init__(tensor.numel() * self.dtype.itemsize)

    def _fill(self, buffer: memoryview, start: int) -> None:
        if not buffer:
            return
        flat, first = torch.frombuffer(buffer, dtype=self.dtype), start // self.dtype.itemsize
        if isinstance(self.tensor, StoredTensor) and self.tensor.is_contiguous():
            self.tensor.read_into(flat, first)
        else:
            flat.copy_(_flattened(self)[first : first + len(flat)])


@lru_cache(maxsize=2)  # one for each thread of a save, so that a strided tensor is not reordered for every block
def _flattened(elements: Elements) -> Tensor:
    tensor = elements.tensor
    return (tensor.read_whole() if isinstance(tensor, StoredTensor) else tensor.detach()).reshape(-1)


class Range(NamedTuple):
    """Bytes of a storage."""

    storage: Storage
    start: int
    size: int

    @classmethod
    def whole(cls, storage: Storage) -> "Range":
        return cls(storage, 0, storage.nbytes)


class Joined(Storage):
    """Ranges of other storages, end to end."""

    def __init__(self, ranges: Sequence[Range]) -> None:
        if any(not 0 <= start <= start + size <= storage.nbytes for storage, start, size in ranges):
            raise ValueError("a tensor reaches past the end of its data")
        self._ranges = [each for each in ranges if each.size]
        *self._starts, nbytes = accumulate((each.size for each in self._ranges), initial=0)
        super().__init__(nbytes)

    def _fill(self, buffer: memoryview, start: int) -> None:
        index = bisect_right(self._starts, start) - 1
        while buffer:
            (storage, first, size), within = self._ranges[index], start - self._starts[index]
            count = min(len(buffer), size - within)
            storage.fill(buffer[:count], first + within)
            buffer, start, index = buffer[count:], start + count, index + 1
