"""Each tensor's sum of squares and non-finite flag. Tiles are summed apart and then in order, so results repeat."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .checks import check_flat, check_stats
from .floats import OPTIONS, widen
from .layout import Layout
from .tiles import TILE, first_tile, locate, tiles

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def sum_of_squares(values: tl.tensor) -> tl.tensor:
    """In float64, where no narrower value's square overflows, so the sum also tells whether all were finite."""
    wide = widen(values, tl.float64)
    return tl.sum(wide * wide)


@triton.jit(do_not_specialize=["count"])
def _measure(flat: tl.tensor, partials: tl.tensor, table: tl.tensor, count: tl.int32) -> None:
    tile = tl.program_id(0)
    _index, offset, _chunk, _numel, start, inside = locate(table, tile, count * 0, count)
    tl.store(partials + tile, sum_of_squares(tl.load(flat + (offset + start) + tl.arange(0, TILE), inside, 0.0)))


@triton.jit(do_not_specialize=["ranks"])
def _total(partials: tl.tensor, stats: tl.tensor, table: tl.tensor, ranks: tl.int32) -> None:
    index = tl.program_id(0)
    start = first_tile(table, index) * ranks
    stop = first_tile(table, index + 1) * ranks
    sums = tl.full((TILE,), 0, tl.float64)
    while start < stop:
        places = start + tl.arange(0, TILE)
        sums += tl.load(partials + places, places < stop, 0.0)
        start += TILE
    result = tl.sum(sums)
    tl.store(stats + 2 * index, result)
    tl.store(stats + 2 * index + 1, tl.where(result < _INFINITY, 0.0, 1.0))


def total(partials: Tensor, table: Tensor, stats: Tensor) -> None:
    """Fills `stats` from sums of squares with a row for each tile and a column for each rank."""
    _total[(stats.shape[0],)](partials, stats, table, partials.shape[1], **OPTIONS)


def measure(flat: Tensor, layout: Layout, stats: Tensor) -> None:
    """`reference.measure` in one pass over `flat`."""
    check_flat(layout.size, flat=flat)
    check_stats(stats, layout)
    starts, table = tiles(layout, flat.device)
    partials = stats.new_empty(starts[-1], 1)
    with torch.cuda.device_of(flat):
        _measure[(starts[-1],)](flat, partials, table, len(layout.numels), **OPTIONS)
        total(partials, table, stats)
