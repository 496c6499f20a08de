"""What the fused updates need to know about each stock optimizer."""

from typing import Any, Protocol

import torch
from torch.optim import SGD, Adam, Optimizer

from lightning_zero.torch_internals import steps_like
from lightning_zero_kernels.steps import AdamStep, SgdStep

Group = dict[str, Any]
State = dict[str, Any]


class Recipe(Protocol):
    kernel: str
    moments: tuple[str, ...]

    def accepts(self, group: Group) -> bool: ...

    def moments_in(self, group: Group) -> tuple[str, ...]: ...

    def advance(self, group: Group, states: list[State]) -> list[Any]:
        """Counts a step for these parameters, and returns each one's hyperparameters."""


class AdamRecipe:
    kernel = "adam"
    moments: tuple[str, ...] = "exp_avg", "exp_avg_sq"

    def accepts(self, group: Group) -> bool:
        return not (group["amsgrad"] or group["differentiable"] or group["capturable"])

    def moments_in(self, group: Group) -> tuple[str, ...]:
        return self.moments

    def advance(self, group: Group, states: list[State]) -> list[Any]:
        for state in states:
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            elif not state["step"].is_cpu:  # `fused=True` loads it onto the device, where reading it would wait
                state["step"] = state["step"].cpu()
        counters = [state["step"] for state in states]
        torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1)
        numbers = [counter.item() for counter in counters]
        lr, beta1, beta2, eps, decay = map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
        shared = AdamStep(lr, beta1, beta2, eps, decay, group["decoupled_weight_decay"], group["maximize"], number=0)
        steps = {number: shared._replace(number=number) for number in set(numbers)}
        return [steps[number] for number in numbers]


class SgdRecipe:
    kernel = "sgd"
    moments: tuple[str, ...] = ("momentum_buffer",)

    def accepts(self, group: Group) -> bool:
        return not group["differentiable"]

    def moments_in(self, group: Group) -> tuple[str, ...]:
        return self.moments if group["momentum"] else ()

    def advance(self, group: Group, states: list[State]) -> list[Any]:
        lr, momentum, dampening, decay = (float(group[key]) for key in ("lr", "momentum", "dampening", "weight_decay"))
        later = SgdStep(lr, momentum, dampening, decay, group["nesterov"], group["maximize"], first=False)
        first = later._replace(first=True)
        return [first if state.get("momentum_buffer") is None else later for state in states]


def recipe_for(optimizer: Optimizer) -> Recipe | None:
    if steps_like(optimizer, Adam):
        return AdamRecipe()
    return SgdRecipe() if steps_like(optimizer, SGD) else None


def count_moments(optimizer: Optimizer, group: Group) -> int:
    """The tensors of a parameter's size that the optimizer is sure to keep."""
    optim = torch.optim
    if isinstance(optimizer, Adam | optim.Adamax | optim.NAdam | optim.RAdam | optim.Adadelta | optim.Rprop):
        return 2 + group.get("amsgrad", False)
    if isinstance(optimizer, optim.RMSprop):
        return 1 + bool(group["momentum"]) + group["centered"]
    if isinstance(optimizer, optim.Adagrad | optim.ASGD | optim.Muon):
        return 1
    return int(isinstance(optimizer, SGD) and bool(group["momentum"]))
