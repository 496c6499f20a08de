"""Adam and SGD as one pass over host memory. Each call uses one thread and releases the GIL.

The loops round where `torch.optim` rounds, which changes nothing unless the weights have 16 bits.
The intrinsics are in this file because numba's disk cache only notices edits to a loop's own file.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic
from torch import Tensor

from lightning_zero_kernels.checks import check_flat, momentum_in_use
from lightning_zero_kernels.coefficients import adam_coefficients, sgd_coefficients
from lightning_zero_kernels.steps import AdamStep, SgdStep

# numba has no 16-bit floats, so their bits travel as integers, and the sign tells the two apart.
_CARRIERS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
_BFLOAT16, _FLOAT16 = types.int16, types.uint16
_I16, _I32 = ir.IntType(16), ir.IntType(32)

# Python's error model would test each divisor, which stops vectorisation.
_compiled = njit(nogil=True, cache=True, error_model="numpy")


def _wide(stored: Any) -> Any:
    return types.float64 if stored == types.float64 else types.float32


def _emit_decode(builder: Any, value: Any, stored: Any) -> Any:
    if stored == _BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(value, _I32), _I32(16)), ir.FloatType())
    if stored == _FLOAT16:
        return builder.fpext(builder.bitcast(value, ir.HalfType()), ir.FloatType())
    return value


def _emit_encode(builder: Any, value: Any, stored: Any) -> Any:
    if stored == _FLOAT16:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), _I16)
    if stored == _BFLOAT16:
        bits = builder.bitcast(value, _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        nearest_even = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
        # The carry could turn a NaN into an infinity or a zero.
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, _I32(0x7FC0), nearest_even), _I16)
    return value


@intrinsic
def _decode(_: Any, stored: Any) -> Any:
    """An array's element as a float."""
    return _wide(stored)(stored), lambda _, builder, __, args: _emit_decode(builder, args[0], stored)


@intrinsic
def _encode(_: Any, value: Any, array: Any) -> Any:
    """A float as an element of `array`."""
    signature = array.dtype(_wide(array.dtype), array)
    return signature, lambda _, builder, __, args: _emit_encode(builder, args[0], array.dtype)


@intrinsic
def _round(_: Any, value: Any, array: Any) -> Any:
    """The nearest float that `array` can hold."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return _emit_decode(builder, _emit_encode(builder, args[0], array.dtype), array.dtype)

    return _wide(array.dtype)(_wide(array.dtype), array), emit


@intrinsic
def _fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where torch fuses it, and alike in a loop's vector body and its tail."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        kind = args[0].type
        fused = builder.module.declare_intrinsic("llvm.fmuladd", [kind], ir.FunctionType(kind, [kind] * 3))
        return builder.call(fused, args)

    return a(a, a, a), emit


@intrinsic
def _flush(_: Any, value: Any) -> Any:
    """Zero for a denormal. An idle weight's moments decay into denormals and stay there, which is slow on x86."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        kind = args[0].type
        size = builder.call(builder.module.declare_intrinsic("llvm.fabs", [kind]), args)
        tiny = kind(float(np.finfo(value.name).smallest_normal))
        return builder.select(builder.fcmp_ordered("<", size, tiny), kind(0), args[0])

    return value(value), emit


@_compiled
def _adam(weight: Any, grad: Any, exp_avg: Any, exp_avg_sq: Any, copy: Any, scalars: Any) -> None:
    factor, sign, shrink, penalty, gain1, beta2, gain2, correction, eps, step_size = scalars
    # `lerp` starts from the nearer end.
    from_grad = gain1 >= 0.5
    slope = gain1 - np.float32(1) if from_grad else gain1
    for i in range(len(weight)):
        value = _decode(weight[i])
        gradient = _round(_decode(grad[i]) * (factor * sign), weight)
        if penalty != 0:
            gradient = _round(_fma(value, penalty, gradient), weight)
        mean = _decode(exp_avg[i])
        mean = _flush(_round(_fma(slope, gradient - mean, gradient if from_grad else mean), weight))
        square = _round(_decode(exp_avg_sq[i]) * beta2, weight)
        square = _flush(_round(_fma(gain2 * gradient, gradient, square), weight))
        divisor = _round(_round(_round(np.sqrt(square), weight) / correction, weight) + eps, weight)
        value = _round(_round(value * shrink, weight) - step_size * mean / divisor, weight)
        exp_avg[i] = _encode(mean, exp_avg)
        exp_avg_sq[i] = _encode(square, exp_avg_sq)
        weight[i] = _encode(value, weight)
        if copy is not None:
            copy[i] = _encode(value, copy)


@_compiled
def _sgd(weight: Any, grad: Any, momentum_buffer: Any, copy: Any, scalars: Any, first: bool, nesterov: bool) -> None:
    factor, sign, penalty, momentum, gain, lr = scalars
    for i in range(len(weight)):
        value = _decode(weight[i])
        gradient = _round(_decode(grad[i]) * (factor * sign), weight)
        if penalty != 0:
            gradient = _round(_fma(value, penalty, gradient), weight)
        if momentum_buffer is not None:
            velocity = _round(_decode(momentum_buffer[i]) * momentum, weight)
            velocity = _flush(gradient if first else _round(_fma(gradient, gain, velocity), weight))
            momentum_buffer[i] = _encode(velocity, momentum_buffer)
            gradient = _round(_fma(velocity, momentum, gradient), weight) if nesterov else velocity
        value = _round(_fma(gradient, -lr, value), weight)
        weight[i] = _encode(value, weight)
        if copy is not None:
            copy[i] = _encode(value, copy)


def _arrays(weight: Tensor, **others: Tensor | None) -> list[np.ndarray | None]:
    check_flat(weight.numel(), weight=weight, **others)
    tensors = weight, *others.values()
    return [None if t is None else t.detach().view(_CARRIERS.get(t.dtype, t.dtype)).numpy() for t in tensors]


def _scalars(weight: Tensor, *values: float) -> np.ndarray:
    return np.array(values, np.float64 if weight.dtype == torch.float64 else np.float32)


def adam(
    weight: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: AdamStep,
    *,
    grad_factor: float = 1.0,
    copy: Tensor | None = None,
) -> None:
    """One step of `torch.optim.Adam` or `AdamW` on `grad * grad_factor`. `copy` receives the new weight, rounded."""
    arrays = _arrays(weight, grad=grad, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq, copy=copy)
    _adam(*arrays, _scalars(weight, grad_factor, *adam_coefficients(step)))


def sgd(
    weight: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor | None,
    step: SgdStep,
    *,
    grad_factor: float = 1.0,
    copy: Tensor | None = None,
) -> None:
    """One step of `torch.optim.SGD` on `grad * grad_factor`. `copy` receives the new weight, rounded."""
    arrays = _arrays(weight, grad=grad, momentum_buffer=momentum_in_use(momentum_buffer, step), copy=copy)
    _sgd(*arrays, _scalars(weight, grad_factor, *sgd_coefficients(step)), bool(step.first), bool(step.nesterov))
