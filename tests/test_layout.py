"""Properties of the slice arithmetic, on seeded random layouts."""

import random
from itertools import pairwise

import pytest

from lightning_zero_kernels.layout import ALIGNMENT, Layout, span
from lightning_zero_kernels.runs import runs


@pytest.fixture(params=range(4))
def layouts(request):
    pick = random.Random(request.param)

    def numel():
        return pick.randrange(pick.choice((2, 20, 5000, 2**40)))

    return [Layout([numel() for _ in range(pick.randrange(12))], pick.choice((1, 2, 3, 7, 64))) for _ in range(100)]


def test_each_element_has_one_owner(layouts):
    for layout in layouts:
        for numel, chunk in zip(layout.numels, layout.chunks, strict=True):
            spans = [span(numel, layout.world_size, rank) for rank in range(layout.world_size)]
            assert (spans[0][0], spans[-1][1]) == (0, numel)
            assert all(before[1] == after[0] for before, after in pairwise(spans))
            assert all(0 <= stop - start <= chunk for start, stop in spans)


def test_padding_comes_last_so_that_chunks_join_into_the_tensor(layouts):
    for layout in layouts:
        for numel, chunk in zip(layout.numels, layout.chunks, strict=True):
            for rank in range(layout.world_size):
                start, stop = span(numel, layout.world_size, rank)
                assert start == rank * chunk or start == stop == numel


def test_chunks_are_aligned_and_as_small_as_that_allows(layouts):
    for layout in layouts:
        for numel, chunk in zip(layout.numels, layout.chunks, strict=True):
            assert chunk % ALIGNMENT == 0
            assert 0 <= chunk * layout.world_size - numel < ALIGNMENT * layout.world_size


def test_chunks_fill_the_buffer_in_order(layouts):
    for layout in layouts:
        ends = [offset + chunk for offset, chunk in zip(layout.offsets, layout.chunks, strict=True)]
        assert [0, *ends] == [*layout.offsets, layout.size]


def test_runs_cover_the_layout_and_join_only_small_tensors(layouts):
    for layout in layouts:
        found = runs(layout, 1000, 2000)
        assert [chunk for run in found for chunk in layout.chunks[run.tensors]] == list(layout.chunks)
        for run in found:
            sizes = [chunk * layout.world_size for chunk in layout.chunks[run.tensors]]
            start = layout.offsets[run.tensors.start]
            assert run.columns == slice(start, start + sum(layout.chunks[run.tensors]))
            assert run.single or (max(sizes) <= 1000 and sum(sizes) <= 2000)
