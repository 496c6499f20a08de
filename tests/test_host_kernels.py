"""The fused host updates."""

import re

import kernel_cases as cases
import pytest
import torch
from kernel_cases import BF16, DTYPES, FP16, FP32
from ranks import launch

from lightning_zero.optim import host_kernels
from lightning_zero_kernels.steps import AdamStep, SgdStep

ADAM = AdamStep(0.1, 0.9, 0.99, 1e-8, 0.1, True, False, 3)


@pytest.mark.parametrize("optimizer", cases.OPTIMIZERS)
@pytest.mark.parametrize("case", cases.UPDATES)
def test_updates_match_torch_optim(case, optimizer):
    cases.check_update(host_kernels, "cpu", case, optimizer, as_factor=float)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_the_copy_rounds_as_torch_does(dtype):
    """Every exponent, infinities and NaNs too, with low bits at and beside the ties of both dtypes."""
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    weight = ((torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16)[:, None] | low).flatten().view(FP32)
    expected, copy = weight.to(dtype), torch.empty(len(weight), dtype=dtype)
    host_kernels.sgd(weight, torch.zeros_like(copy), None, SgdStep(0, 0, 0, 0, False, False, False), copy=copy)
    cases.assert_same(copy, expected)


@pytest.mark.parametrize("dtype", DTYPES[::2])
def test_the_result_does_not_depend_on_how_the_range_is_cut(dtype):
    torch.manual_seed(0)
    whole = torch.rand(4, 1000).to(dtype)
    pieces = whole.clone()
    host_kernels.adam(*whole, ADAM, grad_factor=0.3)
    for piece in pieces.split(3, dim=1):
        host_kernels.adam(*piece, ADAM, grad_factor=0.3)
    cases.assert_same(pieces, whole)


def test_idle_moments_reach_zero_and_not_denormals():
    weight, grad, moments = torch.ones(64), torch.zeros(64), torch.full((2, 64), 1.3e-38)
    for _ in range(20):
        host_kernels.adam(weight, grad, *moments, ADAM)
    assert not moments.view(torch.int32).any()


def test_a_short_buffer_is_refused():
    with pytest.raises(ValueError, match=r"`copy` must be .* 8 elements"):
        host_kernels.adam(*torch.zeros(4, 8), ADAM, copy=torch.zeros(7, dtype=BF16))


def test_adam_is_vectorised_and_a_new_process_finds_it_compiled(tmp_path):
    def body():
        import importlib

        from numba.core.config import reload_config

        # The fork server may have imported both before the cache's folder was set.
        reload_config()
        module = importlib.reload(importlib.import_module("lightning_zero.optim.host_kernels"))
        weight, mean, square = torch.ones(3, 64)
        grad, copy = torch.ones(2, 64, dtype=BF16)
        module.adam(weight, grad, mean, square, ADAM, copy=copy)
        loop = module._adam
        return sum(loop.stats.cache_hits.values()), loop.inspect_llvm(loop.signatures[0])

    (cold_hits, code), (warm_hits, _) = (
        launch(body, 1, environment={"NUMBA_CACHE_DIR": str(tmp_path)})[0] for _ in range(2)
    )
    assert (cold_hits, warm_hits) == (0, 1)
    assert re.search(r"llvm\.sqrt\.(nx)?v\d+f32", code)
