"""The bytes behind a checkpoint's tensors, read a range at a time and checked as they are read."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from zlib import crc32

import torch
from torch import Tensor

from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.places import OpenFile
from lightning_zero.runtime import progress

# The largest piece. It is still in the processor's cache when the checksum pass is followed by the write.
BLOCK = 4 << 20
_EXTENTS_PER_REQUEST = 8  # to an object store, where each request is slow to start


def view_bytes(flat: Tensor) -> memoryview:
    """The memory of a flat, contiguous CPU tensor."""
    return flat.detach().view(torch.uint8).numpy().data if flat.numel() else memoryview(bytearray())


def new_bytes(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


class Storage(ABC):
    """Bytes that stay where they are until they are asked for. A new format implements `_fill`."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.loaded: Tensor | None = None

    @abstractmethod
    def _fill(self, buffer: memoryview, start: int) -> None:
        """Fills `buffer` with the bytes from `start` on. Raises `CheckpointError` if they are damaged."""

    def fill(self, buffer: memoryview, start: int) -> None:
        if self.loaded is None:
            self._fill(buffer, start)
            progress.advance(len(buffer))
        else:
            buffer[:] = view_bytes(self.loaded)[start : start + len(buffer)]

    def read(self, start: int, stop: int) -> Tensor:
        data = new_bytes(stop - start)
        self.fill(view_bytes(data), start)
        return data

    def blocks(self) -> Iterator[memoryview]:
        """Everything in order, through one buffer."""
        scratch = view_bytes(new_bytes(min(self.nbytes, BLOCK)))
        for start in range(0, self.nbytes, BLOCK):
            self.fill(block := scratch[: self.nbytes - start], start)
            yield block

    def load(self) -> Tensor:
        """Reads everything and keeps it, so that edits stick and tensors that shared memory still do."""
        if self.loaded is None:
            self.loaded = self.read(0, self.nbytes)
        return self.loaded


@dataclass
class Extent:
    """A range of a file. `crc` is None when there is nothing (more) to check."""

    file: OpenFile
    offset: int
    size: int
    crc: int | None

    def check(self, data: memoryview) -> None:
        if self.crc is not None:
            self._compare(crc32(data))

    def verify(self) -> None:
        """Checks the whole extent once, for readers that want a part of it."""
        if self.crc is None:
            return
        crc, scratch = 0, view_bytes(new_bytes(min(self.size, BLOCK)))
        for start in range(0, self.size, BLOCK):
            block = scratch[: self.size - start]
            self.file.fill(block, self.offset + start)
            crc = crc32(block, crc)
        self._compare(crc)
        self.crc = None

    def _compare(self, crc: int) -> None:
        if self.crc not in (None, crc):
            raise CheckpointError(
                f"{self.file.place} is damaged: bytes {self.offset} to {self.offset + self.size} fail their checksum."
            )


class FileStorage(Storage):
    """Extents of files, end to end."""

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.extents = extents
        *self._starts, nbytes = accumulate((extent.size for extent in extents), initial=0)
        super().__init__(nbytes)

    def _fill(self, buffer: memoryview, start: int) -> None:
        index = bisect_right(self._starts, start) - 1
        while buffer:
            extent, within = self.extents[index], start - self._starts[index]
            if within == 0 and (run := self._one_request(index, len(buffer))):
                count, index = sum(each.size for each in run), index + len(run)
                extent.file.fill(buffer[:count], extent.offset)
                extent.file.forget(extent.offset, count)
                for each in run:
                    each.check(buffer[each.offset - extent.offset :][: each.size])
            else:
                count, index = min(len(buffer), extent.size - within), index + 1
                extent.verify()
                extent.file.fill(buffer[:count], extent.offset + within)
            buffer, start = buffer[count:], start + count

    def _one_request(self, index: int, room: int) -> list[Extent]:
        """The whole extents from `index` on that fit in `room` and are best read together."""
        first, run = self.extents[index], []
        end = first.offset
        for extent in self.extents[index : index + (1 if first.file.place.is_local else _EXTENTS_PER_REQUEST)]:
            if extent.file is not first.file or extent.offset != end or end + extent.size > first.offset + room:
                break
            run.append(extent)
            end += extent.size
        return run
