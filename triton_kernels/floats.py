"""Arithmetic inside kernels that rounds as torch does."""

import triton
import triton.language as tl

# Triton's interpreter truncates to bfloat16 and garbles its denormals, so there the bits are worked by hand.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Launch options. Only `tl.fma` fuses a multiply with an add, so results do not depend on Triton's version.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


@triton.jit
def widen(values: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """Casts to the dtype that computes results of dtype `stored`: float32, or float64 for float64."""
    if _INTERPRETED and values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float64 if stored == tl.float64 else tl.float32)


@triton.jit
def narrow(values: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """Rounds to nearest even."""
    wide = widen(values, stored)
    if _INTERPRETED and stored == tl.bfloat16:
        bits = wide.to(tl.uint32, bitcast=True)
        bits = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = wide.to(stored)
    return result


@triton.jit
def rounded(values: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """What a tensor of dtype `stored` would hold, ready for more arithmetic."""
    return widen(narrow(values, stored), stored)


@triton.jit
def scalar(value: tl.tensor, stored: tl.constexpr) -> tl.tensor:
    """A float64 argument in the computing dtype. The interpreter passes it as a Python float, which has no `to`."""
    return widen(tl.full((), value, tl.float64), stored)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """In float32, Triton's `/` is approximate."""
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@triton.jit
def root(values: tl.tensor) -> tl.tensor:
    """In float32, `tl.sqrt` is approximate."""
    return tl.sqrt(values) if values.dtype == tl.float64 else tl.sqrt_rn(values)
