"""fp32 weights behind 16-bit parameters. They live in the optimizer's state, so checkpoints carry them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

KEY = "master_weight"


def wants_master(parameter: Tensor) -> bool:
    return parameter.is_floating_point() and parameter.dtype.itemsize == 2


def follow_edits(master: Tensor, weight: Tensor) -> None:
    """Where the weight is no longer the rounded master, someone has set it, and that value counts."""
    master.copy_(torch.where(master.to(weight.dtype) == weight, master, weight.float()))


@contextmanager
def standing_in(optimizer: Optimizer, fusable: Callable[[dict], set[int]]) -> Iterator[None]:
    """Has an optimizer's own code step over the masters, in place of the parameters."""
    swapped: list[tuple[list[Any], int, Tensor, Tensor]] = []
    with torch.no_grad():
        for group in optimizer.param_groups:
            fused = fusable(group)
            for position, parameter in enumerate(group["params"]):
                if parameter.grad is None or not wants_master(parameter) or id(parameter) in fused:
                    continue
                state = optimizer.state.pop(parameter, {})
                master = state.pop(KEY, None)
                if master is None:
                    master = parameter.detach().float()
                    state = {name: _widened(value) for name, value in state.items()}
                follow_edits(master, parameter)
                master.grad = parameter.grad.float()
                group["params"][position], optimizer.state[master] = master, state
                swapped.append((group["params"], position, parameter, master))
    try:
        yield
    finally:
        with torch.no_grad():
            for parameters, position, parameter, master in swapped:
                master.grad = None
                parameters[position] = parameter.copy_(master)
                optimizer.state[parameter] = {**optimizer.state.pop(master), KEY: master}


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and wants_master(value) else value
