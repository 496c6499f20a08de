"""Turning plain parameters into sharded ones. As under DDP, rank 0's values count."""

import torch
from torch import Tensor, nn

from lightning_zero import torch_internals as internals
from lightning_zero.runtime.device import HOST
from lightning_zero.runtime.world import World
from lightning_zero.sharding.shard import Shard, Source
from lightning_zero.sharding.tensor import ShardedTensor, Window, become, wrap


def can_shard(parameter: Tensor) -> bool:
    """Subclasses such as quantised weights keep their values in ways of their own, so they stay whole."""
    return (
        type(parameter) is nn.Parameter
        and not parameter.is_meta
        and parameter.layout is torch.strided
        and parameter.is_floating_point()
    )


def adopt(world: World, parameter: Tensor, name: str, place: torch.device, device: torch.device | None = None) -> bool:
    """Shards `parameter`, keeping its slice in `place`, if every rank comes to do the same.

    It then reports `device`, by default the one that it was on.
    """
    values = parameter.detach()
    values = values if internals.is_dense(values) else values.contiguous()
    window = Window.of(values)
    whole = window.flatten(values)
    with world.writing(f"shard {name} {window.shape} {window.stride} {window.dtype} {whole.device.type}") as together:
        if not together:
            return False
        shard = Shard.empty(world, whole.numel(), whole.dtype, place)
        if world.size == 1 or world.in_lockstep:
            shard.edit().copy_(shard.cut(whole))
        else:
            shard.scatter(whole, HOST if whole.device.type == "cpu" else world.device.target)
    become(parameter, wrap(Source(shard), window, device or parameter.device))
    return True


def report_device(tensor: ShardedTensor, device: torch.device) -> None:
    """Changes the device that a sharded tensor, and its gradient, compute on. No slice moves."""
    if tensor.device == device:
        return
    grad = become(tensor, wrap(tensor.source, tensor.window, device)).grad
    if isinstance(grad, ShardedTensor):
        report_device(grad, device)
    tensor.grad = grad if grad is None else grad.to(device)
