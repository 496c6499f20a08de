"""What the Adam and SGD kernels share."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .floats import OPTIONS, narrow, rounded, scalar, widen
from .layout import ALIGNMENT

# Four warps give each thread 8 elements: one 16-byte access of a 16-bit dtype.
_BLOCK = tl.constexpr(1024)


def launch(kernel: triton.JITFunction, weight: Tensor, *arguments: Tensor | float | None) -> None:
    """Lengths that are multiples of `ALIGNMENT`, as those of chunks are, get 16-byte accesses."""
    numel = weight.numel()
    with torch.cuda.device_of(weight):
        kernel[(-(-numel // _BLOCK.value),)](
            weight, *arguments, vector=1 if numel % ALIGNMENT else ALIGNMENT, **OPTIONS
        )


@triton.jit
def block(numel: tl.tensor, vector: tl.constexpr) -> tl.tuple:
    """This program's elements, and which of them exist. `numel` is a multiple of `vector`."""
    places = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    return places, places < numel // vector * vector


@triton.jit
def load_step(
    weight: tl.tensor,
    grad: tl.tensor,
    grad_factor: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    sign: tl.tensor,
    penalty: tl.tensor,
) -> tl.tuple:
    """The weights, and the gradient to descend: scaled, signed and with its weight decay."""
    stored: tl.constexpr = weight.dtype.element_ty
    values = widen(tl.load(weight + places, mask), stored)
    gradient = widen(tl.load(grad + places, mask), stored)
    factor = scalar(sign, stored)
    if grad_factor is not None:
        factor *= widen(tl.load(grad_factor), stored)
    gradient = rounded(gradient * factor, stored)
    decay = scalar(penalty, stored)
    return values, tl.where(decay != 0, rounded(tl.fma(values, decay, gradient), stored), gradient)


@triton.jit
def store_weight(weight: tl.tensor, copy: tl.tensor, places: tl.tensor, mask: tl.tensor, values: tl.tensor) -> None:
    result = narrow(values, weight.dtype.element_ty)
    tl.store(weight + places, result, mask)
    if copy is not None:
        tl.store(copy + places, narrow(result, copy.dtype.element_ty), mask)
