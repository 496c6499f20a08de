"""Cuts a checkpoint's storages into pieces, and says which rank has each."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, TypeVar

from torch import Tensor

from lightning_zero.checkpoint.manifest import Checked, Manifest, new_save_id
from lightning_zero.checkpoint.storages import BLOCK, Storage, new_bytes, view_bytes
from lightning_zero.runtime import progress
from lightning_zero_kernels.layout import span

T = TypeVar("T")
_THREADS = 2


class Piece(NamedTuple):
    """Bytes `start` to `stop` of a storage. Its rank's own share of that storage begins at `base`."""

    key: int
    rank: int
    start: int
    stop: int
    base: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass
class Plan:
    """What rank 0 tells the others. `sizes` has (bytes, bytes an element) a storage; 0 means rank 0 has it whole."""

    sizes: list[tuple[int, int]]
    save_id: str = field(default_factory=new_save_id)
    saved_at: float = field(default_factory=time.time)

    def pieces(self, world_size: int) -> list[Piece]:
        pieces = []
        for key, (nbytes, itemsize) in enumerate(self.sizes):
            for rank in range(world_size if itemsize else 1):
                first, last = span(nbytes // itemsize, world_size, rank) if itemsize else (0, nbytes)
                start, stop = first * (itemsize or 1), last * (itemsize or 1)
                # Cuts at multiples of the block are shared by all world sizes, so most pieces are reread whole.
                cuts = [start, *range(start // BLOCK * BLOCK + BLOCK, stop, BLOCK), stop]
                pieces += [Piece(key, rank, a, b, start) for a, b in pairwise(cuts) if a < b]
        return pieces

    def manifest(self, layout: str, pieces: list[Piece], crcs: list[list[int]]) -> Manifest:
        """`crcs[rank]` are the checksums of that rank's pieces, in order."""
        storages: list[list[Checked]] = [[] for _ in self.sizes]
        remaining = [iter(each) for each in crcs]
        for piece in pieces:
            storages[piece.key].append(Checked(piece.rank, piece.size, next(remaining[piece.rank])))
        return Manifest(layout, self.save_id, self.saved_at, len(crcs), storages)


@dataclass
class Contents:
    """What one rank brings to a save: by storage key, its share of the bytes."""

    pickle: bytes
    shares: dict[int, Tensor | Storage]
    _buffers: threading.local = field(default_factory=threading.local)

    def buffer(self, piece: Piece) -> Tensor:
        """Room for `piece`, until this thread asks again. Fresh memory would cost more than the copy into it."""
        if not hasattr(self._buffers, "block"):
            self._buffers.block = new_bytes(BLOCK)
        return self._buffers.block[: piece.size]

    def read(self, piece: Piece) -> Tensor:
        share, start = self.shares[piece.key], piece.start - piece.base
        if isinstance(share, Storage):
            share.fill(view_bytes(data := self.buffer(piece)), start)
            return data
        progress.advance(piece.size)
        data = share[start : start + piece.size]
        return data if data.is_cpu else self.buffer(piece).copy_(data)


def in_parallel(action: Callable[[Piece], T], pieces: Iterable[Piece]) -> Iterator[T]:
    """Like `map`, a few blocks ahead, so that copies and checksums run while the disk is busy."""
    with ThreadPoolExecutor(_THREADS, "checkpoint-io") as pool:
        running: deque[Future[list[T]]] = deque()
        for batch in _batches(pieces):
            running.append(pool.submit(list, map(action, batch)))
            if len(running) > _THREADS:
                yield from running.popleft().result()
        for future in running:
            yield from future.result()


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += piece.size
        if size >= BLOCK:
            yield batch
            batch, size = [], 0
    yield batch
