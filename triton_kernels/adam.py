"""Adam and AdamW as one pass over device memory."""

import triton
import triton.language as tl
from torch import Tensor

from .checks import check_flat
from .coefficients import adam_coefficients
from .floats import divide, narrow, root, rounded, scalar, widen
from .steps import AdamStep
from .updates import block, launch, load_step, store_weight


@triton.jit(do_not_specialize=["numel"])
def _adam(
    weight: tl.tensor,
    grad: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    grad_factor: tl.tensor,
    copy: tl.tensor,
    numel: tl.int64,
    sign: tl.float64,
    shrink: tl.float64,
    penalty: tl.float64,
    gain1: tl.float64,
    beta2: tl.float64,
    gain2: tl.float64,
    correction: tl.float64,
    eps: tl.float64,
    step_size: tl.float64,
    vector: tl.constexpr,
) -> None:
    stored: tl.constexpr = weight.dtype.element_ty
    places, mask = block(numel, vector)
    values, gradient = load_step(weight, grad, grad_factor, places, mask, sign, penalty)
    mean = widen(tl.load(exp_avg + places, mask), stored)
    square = widen(tl.load(exp_avg_sq + places, mask), stored)

    # Each `rounded` stands where torch stores a tensor. Like `lerp`, the mean starts from the nearer end.
    gain = scalar(gain1, stored)
    slope, end = tl.where(gain < 0.5, gain, gain - 1), tl.where(gain < 0.5, mean, gradient)
    mean = rounded(tl.fma(gradient - mean, slope, end), stored)
    square = rounded(square * scalar(beta2, stored), stored)
    square = rounded(tl.fma(scalar(gain2, stored) * gradient, gradient, square), stored)
    divisor = rounded(divide(rounded(root(square), stored), scalar(correction, stored)), stored)
    divisor = rounded(divisor + scalar(eps, stored), stored)
    values = rounded(values * scalar(shrink, stored), stored)
    values -= divide(scalar(step_size, stored) * mean, divisor)

    tl.store(exp_avg + places, narrow(mean, stored), mask)
    tl.store(exp_avg_sq + places, narrow(square, stored), mask)
    store_weight(weight, copy, places, mask, values)


def adam(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: AdamStep,
    *,
    grad_factor: Tensor | None = None,
    copy: Tensor | None = None,
) -> None:
    """`reference.adam` in one launch."""
    numel = weight.numel()
    check_flat(numel, weight=weight, grad=grad, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq, copy=copy)
    launch(_adam, weight, grad, exp_avg, exp_avg_sq, grad_factor, copy, numel, *adam_coefficients(step))
