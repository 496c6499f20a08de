"""Cuts each chunk of a layout into tiles. One program handles one tile of one rank."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .layout import ALIGNMENT, Layout

# Four warps give each thread 32 elements, which outweighs the work of locating the tile.
TILE = tl.constexpr(4096)
_ALIGNMENT = tl.constexpr(ALIGNMENT)
_FIELDS = tl.constexpr(4)


class Tiles(NamedTuple):
    starts: tuple[int, ...]  # each tensor's first tile, and then the number of tiles
    table: Tensor  # a row for each tensor: first tile, offset, chunk, numel; and a row that closes the last


def tiles(layout: Layout, device: torch.device) -> Tiles:
    """The table is copied to the device once, because a copy for each launch would queue behind bulk transfers."""
    return _tiles(layout.numels, layout.world_size, device)


@lru_cache(maxsize=4096)
def _tiles(numels: tuple[int, ...], world_size: int, device: torch.device) -> Tiles:
    layout = Layout(numels, world_size)
    starts = tuple(accumulate((-(-chunk // TILE.value) for chunk in layout.chunks), initial=0))
    rows = [*zip(starts, layout.offsets, layout.chunks, numels, strict=False), (starts[-1], layout.size, 0, 0)]
    return Tiles(starts, torch.tensor(rows, dtype=torch.int64, device=device))


@triton.jit
def aligned(count: tl.tensor) -> tl.tensor:
    """Changes no multiple of `ALIGNMENT`, but proves it to be one, which lets the compiler use 16-byte accesses."""
    return count // _ALIGNMENT * _ALIGNMENT


@triton.jit
def first_tile(table: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(table + index * _FIELDS)


@triton.jit
def locate(table: tl.tensor, tile: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """Finds a tile's tensor among `low` to `high`.

    Returns its index, offset, chunk and numel, where the tile starts in the chunk, and which lanes lie in the chunk.
    """
    while high - low > 1:
        middle = (low + high) // 2
        reached = first_tile(table, middle) <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    row = table + low * _FIELDS
    chunk = aligned(tl.load(row + 2))
    start = (tile - tl.load(row)) * TILE
    inside = tl.arange(0, TILE) < aligned(tl.minimum(chunk - start, TILE).to(tl.int32))
    return low, aligned(tl.load(row + 1)), chunk, tl.load(row + 3), start, inside
