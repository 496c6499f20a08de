"""SGD as one pass over device memory."""

import triton
import triton.language as tl
from torch import Tensor

from .checks import check_flat, momentum_in_use
from .coefficients import sgd_coefficients
from .floats import narrow, rounded, scalar, widen
from .steps import SgdStep
from .updates import block, launch, load_step, store_weight


@triton.jit(do_not_specialize=["numel", "first", "nesterov"])
def _sgd(
    weight: tl.tensor,
    grad: tl.tensor,
    momentum_buffer: tl.tensor,
    grad_factor: tl.tensor,
    copy: tl.tensor,
    numel: tl.int64,
    first: tl.int32,
    nesterov: tl.int32,
    sign: tl.float64,
    penalty: tl.float64,
    momentum: tl.float64,
    gain: tl.float64,
    lr: tl.float64,
    vector: tl.constexpr,
) -> None:
    stored: tl.constexpr = weight.dtype.element_ty
    places, mask = block(numel, vector)
    values, gradient = load_step(weight, grad, grad_factor, places, mask, sign, penalty)
    if momentum_buffer is not None:
        keep = scalar(momentum, stored)
        velocity = rounded(widen(tl.load(momentum_buffer + places, mask), stored) * keep, stored)
        velocity = rounded(tl.fma(gradient, scalar(gain, stored), velocity), stored)
        velocity = tl.where(first != 0, gradient, velocity)
        tl.store(momentum_buffer + places, narrow(velocity, stored), mask)
        gradient = tl.where(nesterov != 0, rounded(tl.fma(velocity, keep, gradient), stored), velocity)
    store_weight(weight, copy, places, mask, tl.fma(gradient, -scalar(lr, stored), values))


def sgd(
    weight: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor | None,
    step: SgdStep,
    *,
    grad_factor: Tensor | None = None,
    copy: Tensor | None = None,
) -> None:
    """`reference.sgd` in one launch."""
    numel = weight.numel()
    check_flat(numel, weight=weight, grad=grad, momentum_buffer=momentum_buffer, copy=copy)
    velocity, flags = momentum_in_use(momentum_buffer, step), (int(step.first), int(step.nesterov))
    launch(_sgd, weight, grad, velocity, grad_factor, copy, numel, *flags, *sgd_coefficients(step))
