"""Splits a layout into runs, so that the cost in Python follows its bytes and not its number of tensors."""

from functools import lru_cache
from typing import NamedTuple

from .layout import Layout


class Run(NamedTuple):
    """Neighbouring tensors, and the part of a rank's buffer that they fill."""

    tensors: slice
    columns: slice

    @property
    def single(self) -> bool:
        return self.tensors.stop - self.tensors.start == 1


@lru_cache(maxsize=4096)
def runs(layout: Layout, small: int, limit: int) -> tuple[Run, ...]:
    """Tensors of up to `small` elements share runs of up to `limit`. Each larger one has a run of its own."""
    starts: list[int] = []
    room = -1
    for index, chunk in enumerate(layout.chunks):
        numel = chunk * layout.world_size
        if numel > min(small, room):
            starts.append(index)
            room = limit if numel <= small else -1
        room -= numel
    edges = *layout.offsets, layout.size
    stops = [*starts[1:], len(layout.chunks)]
    return tuple(Run(slice(a, b), slice(edges[a], edges[b])) for a, b in zip(starts, stops, strict=False))
