"""Packs many tensors into the rank-major buffer that a reduce-scatter takes."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .checks import FLOATS, check_partition
from .floats import OPTIONS, narrow, scalar, widen
from .layout import Layout
from .measure import sum_of_squares, total
from .tiles import TILE, aligned, locate, tiles

# Addresses travel as kernel arguments, because a table of them would queue behind bulk transfers on its way over.
_SLOTS = tl.constexpr(32)
# A tag above the address bits gives the dtype, so that one compiled kernel takes any mix.
_TAG_SHIFT = tl.constexpr(60)
_FLOAT32, _BFLOAT16, _FLOAT16, _FLOAT64 = map(tl.constexpr, range(1, 5))
_TAGS = {dtype: tag << _TAG_SHIFT.value for tag, dtype in enumerate(FLOATS, start=1)}
_ABSENT = 5 << _TAG_SHIFT.value
_VECTOR_BYTES = tl.constexpr(16)


@triton.jit
def _load(
    address: tl.tensor, start: tl.tensor, count: tl.tensor, dtype: tl.constexpr, stored: tl.constexpr
) -> tl.tensor:
    """Loads `count` elements. The last 16-byte vector is read whole, which is safe as it cannot cross a page."""
    width: tl.constexpr = _VECTOR_BYTES * 8 // dtype.primitive_bitwidth
    source = tl.multiple_of(address.to(tl.pointer_type(dtype)), _VECTOR_BYTES)
    lanes = tl.arange(0, TILE)
    return widen(tl.load(source + start + lanes, lanes < (count + width - 1) // width * width), stored)


@triton.jit(do_not_specialize=["first_tile", "low", "high", "size"])
def _partition(
    sources: tl.tuple,
    out: tl.tensor,
    previous: tl.tensor,
    partials: tl.tensor,
    table: tl.tensor,
    first_tile: tl.int32,
    low: tl.int32,
    high: tl.int32,
    size: tl.int64,
    scale: tl.float64,
) -> None:
    stored: tl.constexpr = out.dtype.element_ty
    tile = first_tile + tl.program_id(0)
    rank = tl.program_id(1).to(tl.int64)
    index, offset, chunk, numel, start, inside = locate(table, tile, low, high)
    source = sources[0]
    for slot in tl.static_range(1, _SLOTS):
        source = tl.where(index - low == slot, sources[slot], source)
    tag = source >> _TAG_SHIFT
    address = source - (tag << _TAG_SHIFT)

    begin = rank * chunk + start
    count = tl.maximum(tl.minimum(tl.minimum(numel - begin, chunk - start), TILE), 0).to(tl.int32)
    lanes = tl.arange(0, TILE)
    place = rank * aligned(size) + offset + start
    if previous is not None:
        earlier = tl.load(previous + place + lanes, inside)
    if tag == _BFLOAT16:
        values = _load(address, begin, count, tl.bfloat16, stored)
    elif tag == _FLOAT16:
        values = _load(address, begin, count, tl.float16, stored)
    elif tag == _FLOAT32:
        values = _load(address, begin, count, tl.float32, stored)
    elif tag == _FLOAT64:
        values = _load(address, begin, count, tl.float64, stored)
    else:
        values = widen(tl.full((TILE,), 0, tl.float32), stored)
    if previous is not None:
        values = tl.fma(values, scalar(scale, stored), widen(earlier, stored))
    else:
        values *= scalar(scale, stored)
    result = narrow(tl.where(lanes < count, values, 0.0), stored)
    tl.store(out + place + lanes, result, inside)
    if partials is not None:
        tl.store(partials + tile.to(tl.int64) * tl.num_programs(1) + rank, sum_of_squares(result))


def partition(
    tensors: Sequence[Tensor | None],
    layout: Layout,
    out: Tensor,
    *,
    scale: float = 1.0,
    previous: Tensor | None = None,
    stats: Tensor | None = None,
) -> None:
    """`reference.partition` in one pass: a launch for every 32 tensors, and a small one for `stats`."""
    check_partition(tensors, layout, out, previous, stats)
    # Autograd rarely hands over a view at an odd offset. A copy of it keeps every load 16 bytes wide.
    vector, slots = _VECTOR_BYTES.value, _SLOTS.value
    tensors = [t.clone() if t is not None and t.data_ptr() % vector else t for t in tensors]
    sources = [_ABSENT if t is None else _TAGS[t.dtype] | t.data_ptr() for t in tensors] + [_ABSENT] * slots
    starts, table = tiles(layout, out.device)
    partials = None if stats is None else stats.new_empty(starts[-1], layout.world_size)
    with torch.cuda.device_of(out):
        for low in range(0, len(tensors), slots):
            high, batch = min(low + slots, len(tensors)), tuple(sources[low : low + slots])
            _partition[starts[high] - starts[low], layout.world_size](
                batch, out, previous, partials, table, starts[low], low, high, layout.size, scale, **OPTIONS
            )
        if stats is not None and partials is not None:
            total(partials, table, stats)
