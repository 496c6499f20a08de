"""Ways for users to get at whole, plain weights."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero.runtime.device import HOST
from lightning_zero.runtime.world import current_world
from lightning_zero.sharding.tensor import ShardedTensor, announce_plain, become
from lightning_zero.torch_internals import never_compile


@never_compile
def full_state_dict(module: nn.Module, rank0_only: bool = False) -> dict[str, Any]:
    """`module.state_dict()` as plain CPU tensors. Call it on every rank.

    With `rank0_only`, the other ranks get an empty dict and never hold more than a few units.
    """
    world, state = current_world(), module.state_dict()
    if not any(isinstance(value, ShardedTensor) for value in state.values()):
        return OrderedDict() if rank0_only and world.rank else _copied_to_host(state)
    world.meet("full_state_dict")
    result = OrderedDict() if rank0_only and world.rank else _copied_to_host(state)
    world.meet("the end of full_state_dict")
    return result


def _copied_to_host(state: dict[str, Any]) -> dict[str, Any]:
    tied: dict[Any, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, ShardedTensor):
            key = value.source, value.window
            state[name] = tied[key] = tied[key] if key in tied else value.whole(HOST)
        elif isinstance(value, Tensor):
            state[name] = value.clone() if value.is_cpu else value.to(HOST)
    return state


@never_compile
@contextmanager
def gathered(module: nn.Module) -> Iterator[None]:
    """Inside, `module`'s parameters are plain and whole. Rank 0's edits are kept. Enter it on every rank."""
    world = current_world()
    parameters: list[Any] = [each for each in module.parameters() if isinstance(each, ShardedTensor)]
    if not parameters:
        yield
        return
    world.meet("gathered")
    is_open = True

    def refuse_backward_inside(_: Any) -> None:
        if is_open:
            raise RuntimeError("Gradients cannot be reduced inside `gathered`. End that block before backward.")

    def opened(parameter: ShardedTensor) -> Tensor:
        """Inside a step, gradients have to flow back to the shard."""
        if not (world.computing and records and parameter.requires_grad):
            return parameter.whole()
        whole = parameter.clone().as_subclass(nn.Parameter)
        whole.grad_fn.register_prehook(refuse_backward_inside)  # type: ignore[union-attr]
        return whole

    records = torch.is_grad_enabled()
    with torch.inference_mode(False):
        originals: list[Any] = [become(parameter, opened(parameter)) for parameter in parameters]
    for parameter, original in zip(parameters, originals, strict=True):
        parameter.grad = original.grad
    try:
        yield
        world.meet("the end of gathered")
        with torch.no_grad():
            for parameter, original in zip(parameters, originals, strict=True):
                if _fits(parameter, original):
                    original.data.copy_(parameter)
    finally:
        is_open = False
        for parameter, original in zip(parameters, originals, strict=True):
            if not _fits(parameter, original):
                become(parameter, parameter.detach())
                announce_plain(parameter)
                continue
            if parameter.is_leaf:
                original.grad = parameter.grad
            become(parameter, original)


def _fits(parameter: Tensor, original: ShardedTensor) -> bool:
    return (parameter.shape, parameter.dtype, parameter.device) == (original.shape, original.dtype, original.device)
