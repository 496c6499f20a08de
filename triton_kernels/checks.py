"""Argument checks. Kernels work on raw memory, where a wrong length would corrupt it silently."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .layout import Layout
from .steps import SgdStep

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _fits(tensor: Tensor, numel: int, device: torch.device) -> bool:
    return tensor.shape == (numel,) and tensor.dtype in FLOATS and tensor.is_contiguous() and tensor.device == device


def _misfit(name: str, tensor: Tensor, numel: int, device: torch.device) -> ValueError:
    return ValueError(
        f"`{name}` must be a flat, contiguous float tensor of {numel} elements on {device}, but it has shape "
        f"{tuple(tensor.shape)}, strides {tensor.stride()} and dtype {tensor.dtype}, on {tensor.device}."
    )


def check_flat(numel: int, **tensors: Tensor | None) -> None:
    """The first tensor says which device the others must be on."""
    device = None
    for name, tensor in tensors.items():
        if tensor is not None:
            device = device or tensor.device
            if not _fits(tensor, numel, device):
                raise _misfit(name, tensor, numel, device)


def check_stats(stats: Tensor | None, layout: Layout) -> None:
    shape = len(layout.numels), 2
    if stats is not None and (stats.shape != shape or stats.dtype != torch.float64 or not stats.is_contiguous()):
        raise ValueError(f"`stats` must be a contiguous float64 tensor of shape {shape}.")


def check_partition(
    tensors: Sequence[Tensor | None], layout: Layout, out: Tensor, previous: Tensor | None, stats: Tensor | None
) -> None:
    if len(tensors) != len(layout.numels):
        raise ValueError(f"The layout has {len(layout.numels)} tensors, but {len(tensors)} were given.")
    device = out.device
    for index, (tensor, numel) in enumerate(zip(tensors, layout.numels, strict=True)):
        if tensor is not None and not _fits(tensor, numel, device):
            raise _misfit(f"tensors[{index}]", tensor, numel, device)
    check_flat(layout.world_size * layout.size, out=out, previous=previous)
    check_stats(stats, layout)


def momentum_in_use(momentum_buffer: Tensor | None, step: SgdStep) -> Tensor | None:
    """Like `torch.optim.SGD`, leaves the buffer alone while momentum is 0."""
    if step.momentum and momentum_buffer is None:
        raise ValueError("SGD with momentum needs a `momentum_buffer`.")
    return momentum_buffer if step.momentum else None
