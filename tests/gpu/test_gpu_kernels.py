"""The Triton kernels on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import kernel_cases as cases
import pytest
import torch
from kernel_cases import BF16, FP64

from lightning_zero_kernels.layout import Layout
from lightning_zero_kernels.steps import AdamStep, SgdStep

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
ADAM = AdamStep(0.5, 0.5, 0.75, 0.0, 0.0, False, False, 1)
SGD = SgdStep(0.5, 0.0, 0.0, 0.0, False, False, True)


@pytest.fixture
def kernels():
    yield cases.triton_kernels()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("check", "case"), cases.EACH_CASE)
def test_triton(kernels, check, case):
    check(kernels, "cuda", *case)


@pytest.mark.parametrize("world_size", [1, 3, 8])
@pytest.mark.parametrize("numels", [(20_000_003, 2048, 4_194_304), (64, 4096, 193, 12288) * 200], ids=["large", "many"])
def test_triton_agrees_with_the_reference(kernels, numels, world_size):
    cases.check_agrees_with_reference(kernels, "cuda", numels, world_size)


@pytest.mark.parametrize("world_size", [1, 8])
def test_offsets_beyond_32_bits(kernels, world_size):
    numel = 2**31 + 2**20
    if torch.cuda.mem_get_info()[0] < 10 * numel:
        pytest.skip("needs 22 GB of free GPU memory")
    layout = Layout((numel, 64), world_size)
    large, small = (torch.ones(n, dtype=BF16, device="cuda") for n in layout.numels)
    large[-64:], small[:] = 2, 3
    packed, out = (large.new_zeros(numel + 64) for _ in range(2))
    stats = torch.empty(2, 2, dtype=FP64, device="cuda")
    kernels.partition([large, small], layout, packed, stats=stats)
    kernels.gather(packed, layout, out)
    assert stats.tolist() == [[numel + 3 * 64, 0], [9 * 64, 0]]
    assert torch.equal(out[:numel], large) and torch.equal(out[numel:], small)

    kernels.sgd(out[:numel], large, None, SGD)
    assert (out[: numel - 64] == 0.5).all() and (out[numel - 64 : numel] == 1).all()
    kernels.adam(out[:numel], large, packed[:numel].zero_(), torch.zeros_like(large), ADAM)
    assert (out[: numel - 64] == 0).all() and (out[numel - 64 : numel] == 0.5).all()


def test_launches_follow_the_current_stream_and_never_wait(kernels):
    layout = Layout((4096, 64), 2)
    ones, stats = torch.ones(2 * layout.size, device="cuda"), torch.empty(2, 2, dtype=FP64, device="cuda")
    source, packed, out, mean, square = torch.zeros(5, len(ones), device="cuda")
    busy, stream = torch.zeros(2**28, device="cuda"), torch.cuda.Stream()

    def enqueue(value):
        with torch.cuda.stream(stream):
            for _ in range(400):
                busy.add_(1)
            source.fill_(value)
            kernels.partition(source.split(layout.numels), layout, packed, stats=stats)
            kernels.gather(packed, layout, out)
            kernels.adam(out, ones, mean.zero_(), square.zero_(), ADAM, grad_factor=ones[0])
            return stream.query()

    with ThreadPoolExecutor(1) as thread:
        for value in 1, 3:  # the first round compiles, and copies the layout's table
            torch.cuda.synchronize()
            waited = thread.submit(enqueue, value).result()
    stream.synchronize()
    assert not waited
    assert (out == 2.5).all() and stats[:, 0].tolist() == [9 * 4096, 9 * 64]
