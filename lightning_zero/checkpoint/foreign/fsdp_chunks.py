"""Puts a tensor together from the boxes that `torch.distributed.checkpoint` cut it into."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.foreign.files import load_saved
from lightning_zero.checkpoint.places import OpenFile
from lightning_zero.checkpoint.storages import Storage, view_bytes
from lightning_zero.checkpoint.stored_tensor import StoredTensor
from lightning_zero.checkpoint.views import Elements, Joined, Range


class Chunk(Storage):
    """A box at `corner`, stored as a small `torch.save` file that is opened on first use."""

    def __init__(self, file: OpenFile, dtype: torch.dtype, corner: Sequence[int], shape: Sequence[int]) -> None:
        super().__init__(math.prod(shape) * dtype.itemsize)
        if min((0, *corner, *shape)) < 0 or self.nbytes > file.size:
            raise ValueError(f"a chunk of shape {tuple(shape)} does not fit its {file.size} bytes")
        self.file, self.dtype, self.corner, self.shape = file, dtype, tuple(corner), tuple(shape)

    @cached_property
    def _elements(self) -> Elements:
        tensor = load_saved(self.file, weights_only=True)
        if not isinstance(tensor, Tensor) or (tensor.dtype, tensor.shape) != (self.dtype, self.shape):
            raise CheckpointError(f"{self.file.place} is damaged or is from another save: it differs from .metadata.")
        return Elements(tensor)

    def _fill(self, buffer: memoryview, start: int) -> None:
        self._elements.fill(buffer, start)


class _Boxes(Storage):
    """Chunks that are cut along any dimension. A read assembles the rows that it touches."""

    def __init__(self, chunks: Sequence[Chunk], dtype: torch.dtype, shape: Sequence[int]) -> None:
        super().__init__(math.prod(shape) * dtype.itemsize)
        self._chunks, self._dtype, self._shape = chunks, dtype, shape

    def _fill(self, buffer: memoryview, start: int) -> None:
        row = self.nbytes // self._shape[0]
        first, last = start // row, -(-(start + len(buffer)) // row)
        rows = torch.empty(last - first, *self._shape[1:], dtype=self._dtype, device="cpu")
        filled = torch.zeros_like(rows, dtype=torch.bool)
        for chunk in self._chunks:
            top, step = chunk.corner[0], chunk.nbytes // chunk.shape[0]
            low, high = max(first, top), min(last, top + chunk.shape[0])
            if low < high:
                rest = (slice(at, at + size) for at, size in zip(chunk.corner[1:], chunk.shape[1:], strict=True))
                box = slice(low - first, high - first), *rest
                data = chunk.read((low - top) * step, (high - top) * step)
                rows[box], filled[box] = data.view(self._dtype).view(rows[box].shape), True
        if not filled.all():
            raise CheckpointError(f"{self._chunks[0].file.place.parent} is damaged: a tensor's chunks leave a gap.")
        buffer[:] = view_bytes(rows.view(-1))[start - first * row :][: len(buffer)]


def assembled(chunks: Sequence[Chunk], dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    chunks = sorted((chunk for chunk in chunks if chunk.nbytes), key=lambda chunk: chunk.corner)
    sides = (side for chunk in chunks for side in zip(chunk.corner, chunk.shape, shape, strict=True))
    is_inside = all(at + size <= whole for at, size, whole in sides)
    if not is_inside or sum(chunk.nbytes for chunk in chunks) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"the chunks of a tensor do not make up its shape {tuple(shape)}")
    tops = accumulate((chunk.shape[0] for chunk in chunks), initial=0)
    are_rows = len(chunks) < 2 or all(chunk.corner[0] == top for chunk, top in zip(chunks, tops, strict=False))
    storage = Joined([Range.whole(chunk) for chunk in chunks]) if are_rows else _Boxes(chunks, dtype, shape)
    return StoredTensor(storage, dtype, shape)
