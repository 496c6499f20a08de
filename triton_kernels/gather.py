"""Turns what an all-gather delivers into whole tensors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .checks import check_flat
from .floats import OPTIONS, narrow
from .layout import Layout
from .tiles import TILE, aligned, locate, tiles


@triton.jit(do_not_specialize=["count", "size"])
def _gather(packed: tl.tensor, out: tl.tensor, table: tl.tensor, count: tl.int32, size: tl.int64) -> None:
    rank = tl.program_id(1).to(tl.int64)
    _index, offset, chunk, _numel, start, inside = locate(table, tl.program_id(0), count * 0, count)
    lanes = tl.arange(0, TILE)
    values = tl.load(packed + (rank * aligned(size) + offset + start) + lanes, inside)
    if values.dtype != out.dtype.element_ty:
        values = narrow(values, out.dtype.element_ty)
    tl.store(out + (tl.num_programs(1) * offset + rank * chunk + start) + lanes, values, inside)


def gather(packed: Tensor, layout: Layout, out: Tensor) -> None:
    """`reference.gather` in one launch."""
    check_flat(layout.world_size * layout.size, packed=packed, out=out)
    starts, table = tiles(layout, out.device)
    with torch.cuda.device_of(out):
        _gather[starts[-1], layout.world_size](packed, out, table, len(layout.numels), layout.size, **OPTIONS)
