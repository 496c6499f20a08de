"""Argument checks. Kernels work on raw memory, where a wrong length would corrupt it silently."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import Layout
from .steps import SgdStep

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_flat(numel: int, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and (
            tensor.shape != (numel,) or tensor.dtype not in FLOATS or not tensor.is_contiguous()
        ):
            raise ValueError(
                f"`{name}` must be a flat, contiguous float tensor of {numel} elements, but it has shape "
                f"{tuple(tensor.shape)}, strides {tensor.stride()} and dtype {tensor.dtype}."
            )


def check_stats(stats: Tensor | None, layout: Layout) -> None:
    shape = len(layout.numels), 2
    if stats is not None and (stats.shape != shape or stats.dtype != torch.float64 or not stats.is_contiguous()):
        raise ValueError(f"`stats` must be a contiguous float64 tensor of shape {shape}.")


def check_partition(
    tensors: Sequence[Tensor | None], layout: Layout, out: Tensor, previous: Tensor | None, stats: Tensor | None
) -> None:
    if len(tensors) != len(layout.numels):
        raise ValueError(f"The layout has {len(layout.numels)} tensors, but {len(tensors)} were given.")
    for index, (tensor, numel) in enumerate(zip(tensors, layout.numels, strict=True)):
        if tensor is not None and (tensor.numel() != numel or not tensor.is_contiguous()):
            check_flat(numel, **{f"tensors[{index}]": tensor})
    check_flat(layout.world_size * layout.size, out=out, previous=previous)
    check_stats(stats, layout)


def momentum_in_use(momentum_buffer: Tensor | None, step: SgdStep) -> Tensor | None:
    """Like `torch.optim.SGD`, leaves the buffer alone while momentum is 0."""
    if step.momentum and momentum_buffer is None:
        raise ValueError("SGD with momentum needs a `momentum_buffer`.")
    return momentum_buffer if step.momentum else None
