"""What stays whole on every rank and behaves as under DDP: buffers, and parameters that cannot be sharded."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero import torch_internals as internals
from lightning_zero.runtime.world import World
from lightning_zero.sharding.tensor import ShardedTensor


def _unwrapped(tensors: Iterable[Any]) -> Iterator[Tensor]:
    """Quantised weights, such as torchao's, have few operators, and keep their values in plain tensors."""
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__") and not isinstance(tensor, ShardedTensor):
            yield from _unwrapped(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        elif isinstance(tensor, Tensor):
            yield tensor


def _together(tensors: Iterable[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Runs an in-place collective once for each dtype and device."""
    alike = defaultdict(list)
    for tensor in _unwrapped(tensors):
        if tensor.numel() and tensor.layout is torch.strided:
            alike[tensor.dtype, tensor.device].append(tensor.data)  # `.data` leaves saved tensors usable
    for group in alike.values():
        with torch.inference_mode(False):
            flat = torch.cat([tensor.reshape(-1) for tensor in group])
        collective(flat)
        with torch.inference_mode():  # a buffer that was replaced during validation can be written only so
            for tensor, values in zip(group, flat.split([tensor.numel() for tensor in group]), strict=True):
                tensor.copy_(values.view_as(tensor))


def broadcast(world: World, tensors: Iterable[Tensor]) -> None:
    """Collective, straight after a meeting. Gives plain tensors rank 0's values."""
    if world.size > 1:
        _together(tensors, lambda flat: world.collectives(flat.device).broadcast(flat.view(torch.uint8))())


class Replicas:
    def __init__(self, world: World, model: nn.Module) -> None:
        self._world = world
        self._buffers_are_due = True
        ignored = set(internals.names_ignored_by_ddp(model))
        self._parameters = [
            parameter
            for name, parameter in model.named_parameters()
            if not isinstance(parameter, ShardedTensor) and name not in ignored
        ]
        self._buffers = [
            (internals.own_buffers(module), name)
            for prefix, module in model.named_modules()
            for name, _ in internals.own_buffers(module).items()
            if f"{prefix}.{name}".lstrip(".") not in ignored
        ]

    def sync_buffers(self, again_next_time: bool) -> None:
        """DDP's rule: buffers follow rank 0 at the first step after one whose gradients were averaged."""
        if self._buffers_are_due and self._buffers:
            with self._world.present():
                self._world.meet("rank 0's buffers")
                self.broadcast_buffers()
        self._buffers_are_due = again_next_time

    def broadcast_buffers(self) -> None:
        """Collective, straight after a meeting."""
        buffers = (dict(table.items()).get(name) for table, name in self._buffers)
        broadcast(self._world, (buffer for buffer in buffers if buffer is not None))

    def broadcast_parameters(self) -> None:
        """Collective, straight after a meeting."""
        for parameter in self._parameters:
            broadcast(self._world, [parameter])

    def average_gradients(self) -> None:
        """Collective. A gradient stays None if no rank has one."""
        world = self._world
        if world.size == 1 or not self._parameters:
            return
        reports = world.exchange([each.grad is not None for each in self._parameters], "unsharded gradients")
        used = [each for each, *have in zip(self._parameters, *reports, strict=True) if any(have)]
        for parameter in used:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        _together(
            (each.grad for each in used if each.grad is not None),
            lambda flat: world.collectives(flat.device, "gradients").all_reduce(flat.div_(world.size))(),
        )
