"""Host memory for model state. `pin_memory=True` would round each size up to a power of two."""

import mmap
import os
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lightning_zero.runtime.device import HOST, Device, allocate

_HUGE_PAGE = 2**21


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _map(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def allocate_lasting(numel: int, dtype: torch.dtype, place: torch.device) -> Tensor:
    """Like `allocate`. Large host buffers get huge pages, which fault in faster, and go back to the system whole."""
    if place != HOST or numel * dtype.itemsize < _HUGE_PAGE:
        return allocate(numel, dtype, place)
    with torch.inference_mode(False):
        return torch.frombuffer(_map(numel * dtype.itemsize), dtype=dtype)


class Arenas:
    """Hands out zeroed buffers from a few large mappings. A buffer takes memory only while a tensor refers to it."""

    def __init__(self, device: Device, arena_bytes: int) -> None:
        self._device = device
        self._arena_bytes = _round_up(max(arena_bytes, 1), _HUGE_PAGE)
        self._arena: mmap.mmap | None = None
        self._used = 0
        self._pinning = not device.is_host

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        if numel == 0:
            return allocate(0, dtype, HOST)
        size = _round_up(numel * dtype.itemsize, mmap.PAGESIZE)
        if self._arena is None or self._used + size > len(self._arena):
            self._arena, self._used = _map(max(size, self._arena_bytes)), 0
        arena, start = self._arena, self._used
        self._used += size
        memory = np.frombuffer(arena, np.uint8, size, start)
        with torch.inference_mode(False):
            buffer = torch.from_numpy(memory).view(dtype)[:numel]
        pinned = self._pinning and self._pin(buffer, size)
        if pinned:  # `fork`, as in a DataLoader, would copy pinned pages at once
            arena.madvise(mmap.MADV_DONTFORK, start, size)
        unpin = partial(self._device.unpin, buffer.data_ptr()) if pinned else None
        release = weakref.finalize(memory, _release, arena, start, size, unpin, os.getpid())
        release.atexit = False
        return buffer

    def _pin(self, buffer: Tensor, size: int) -> bool:
        buffer.zero_()  # faults the pages in on many threads; the driver would use one
        self._pinning = self._device.pin(buffer.data_ptr(), size)
        if not self._pinning:
            warnings.warn("The system refused to pin host memory, so copies to the GPU will be slower.", stacklevel=1)
        return self._pinning


def _release(arena: mmap.mmap, start: int, size: int, unpin: Callable[[], None] | None, owner: int) -> None:
    if os.getpid() != owner:  # a forked child has neither the pinned pages nor CUDA
        return
    if unpin:
        unpin()
    arena.madvise(mmap.MADV_DONTNEED, start, size)
