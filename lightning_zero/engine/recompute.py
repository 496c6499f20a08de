"""Activation checkpointing by module class."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class _Recomputed:
    """Takes the place of one module's `forward`, so that the names in the state dict stay as they are."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.earlier = module, vars(module).get("forward")
        self.__wrapped__: Callable[..., Any] = module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        return checkpoint(lambda *inputs: self.__wrapped__(*inputs, **kwargs), *args, use_reentrant=False)


def start_recomputing(model: nn.Module, classes: tuple[type[nn.Module], ...]) -> list[nn.Module]:
    modules = [module for module in model.modules() if isinstance(module, classes)]
    for kind in classes:
        if not any(isinstance(module, kind) for module in modules):
            raise ValueError(f"activation_checkpointing names {kind.__name__}, but the model has no such module.")
    for module in modules:
        if not isinstance(module.forward, _Recomputed):
            module.forward = _Recomputed(module)  # type: ignore[method-assign]
    return modules


def stop_recomputing(modules: list[nn.Module]) -> None:
    for module in modules:
        if isinstance(wrapper := module.forward, _Recomputed):
            del module.forward
            if wrapper.earlier is not None:
                module.forward = wrapper.earlier  # type: ignore[method-assign]
