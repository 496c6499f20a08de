"""Activation checkpointing by module class."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_zero import torch_internals as internals

# BatchNorm updates its statistics without autograd's noticing, so a buffer up to this size counts as changed.
_SMALL_BUFFER = 2**16


class _Recomputed:
    """Takes the place of one module's `forward`, so that the names in the state dict stay as they are."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.earlier = module, vars(module).get("forward")
        self.__wrapped__: Callable[..., Any] = module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        # The compiler replays a call's operators and not its side effects.
        run = self.__wrapped__ if torch.compiler.is_compiling() else _Call(self.module, self.__wrapped__)
        names, count = tuple(kwargs), len(args)
        return checkpoint(
            lambda *inputs: run(*inputs[:count], **dict(zip(names, inputs[count:], strict=True))),
            *args,
            *kwargs.values(),
            use_reentrant=False,
        )


class _Call:
    """Its later runs start from the arguments and buffers that its first run saw, and change neither.

    Otherwise BatchNorm would count each batch twice, and attention would add its keys to a cache twice.
    """

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._module, self._forward = module, forward
        self._arguments: Any = None
        self._buffers: list[tuple[Any, str, Tensor]] = []

    @torch.compiler.disable(recursive=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._arguments is not None:
            args, kwargs = _copied(self._arguments, {})
            with _replaced(self._buffers):
                return self._forward(*args, **kwargs)
        self._arguments = _copied((args, kwargs), {})
        tables = [internals.own_buffers(each) for each in self._module.modules()]
        before = [
            (table, name, buffer, internals.version(buffer), buffer.clone())
            for table in tables
            for name, buffer in table.items()
            if buffer is not None and not buffer.is_inference()
        ]
        result = self._forward(*args, **kwargs)
        self._buffers = [
            (table, name, values)
            for table, name, buffer, version, values in before
            if buffer.numel() <= _SMALL_BUFFER or table.get(name) is not buffer or internals.version(buffer) != version
        ]
        return result


@contextmanager
def _replaced(buffers: list[tuple[Any, str, Tensor]]) -> Iterator[None]:
    current = [table[name] for table, name, _ in buffers]
    for table, name, values in buffers:
        table[name] = values.clone()
    try:
        yield
    finally:
        for (table, name, _), buffer in zip(buffers, current, strict=True):
            table[name] = buffer


def _copied(value: Any, seen: dict[int, Any]) -> Any:
    """A copy of the containers and objects around the tensors, which stay the same ones."""
    kind = type(value)
    if id(value) in seen:
        return seen[id(value)]
    if kind is tuple:
        return tuple(_copied(each, seen) for each in value)
    if kind in (list, dict):
        result = seen[id(value)] = value.copy()
        for key, each in enumerate(value) if kind is list else value.items():
            result[key] = _copied(each, seen)
        return result
    if isinstance(value, Tensor | Enum | ModuleType) or callable(value) or not hasattr(value, "__dict__"):
        return value
    try:
        result = seen[id(value)] = copy.copy(value)
    except TypeError:  # a file, a lock or the like
        return value
    if result is not value:
        vars(result).update(_copied(vars(value), seen))
    return result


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
