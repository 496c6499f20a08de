"""The places where torch takes a tensor's memory without asking whether it has any, and would crash."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import RecursiveScriptModule, ScriptModule

from lightning_zero import torch_internals as internals
from lightning_zero.sharding.tensor import ShardedTensor

# All that `target.data = value` asks before it takes over `value`'s pointer.
CAN_TAKE_DATA = torch.ops.aten._has_compatible_shallow_copy_type.default
_can_take_data: Any = internals.decomposition(CAN_TAKE_DATA)


def can_take_data(target: Tensor, value: Tensor) -> bool:
    """Puts a gathered copy behind a sharded `value`, or a plain `target` would be left with a null pointer."""
    if type(value) is ShardedTensor and type(target) is not ShardedTensor:
        if isinstance(value, nn.Parameter):
            raise RuntimeError("A plain tensor's `.data` cannot be a sharded parameter. Assign `parameter.data`.")
        source = value.source
        whole = source.copy_of_whole(value.device) if source.frozen is None else source.frozen
        Tensor.data.__set__(value, value.window.on(whole))  # type: ignore[attr-defined]
    with internals.without_torch_function():  # torch's own kernel asks no subclass
        return _can_take_data(target, value)


def _with_whole_weights(save: Callable[..., Any]) -> Callable[..., Any]:
    """TorchScript holds its tensors in C++, where `gathered` cannot turn them into others."""

    @functools.wraps(save)
    def wrapper(script: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            wholes: dict[int, Tensor] = {}
            for module in script.modules():
                for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
                    if type(weight) is ShardedTensor:
                        if id(weight) not in wholes:
                            wholes[id(weight)] = nn.Parameter(weight.whole(), weight.requires_grad)
                        stack.callback(setattr, module, name, weight)
                        setattr(module, name, wholes[id(weight)])
            return save(script, *args, **kwargs)

    return wrapper


@functools.cache
def guard() -> torch.library.Library:
    """It holds for the whole process, and changes nothing for plain tensors."""
    for kind, name in product((RecursiveScriptModule, ScriptModule), ("save", "save_to_buffer")):
        if save := vars(kind).get(name):  # torch 2.16 has dropped TorchScript
            setattr(kind, name, _with_whole_weights(save))
    library = torch.library.Library("aten", "IMPL")
    # Autograd answers this question itself, before dispatch reaches a tensor subclass.
    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(CAN_TAKE_DATA, can_take_data, key)
    return library  # the kernels last as long as it does


def subclass_being_made() -> Any:
    """A quantised weight's constructor calls `_make_subclass`, which detaches and then wants that class or none."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("view", "__torch_dispatch__") and frame.f_back:
        frame = frame.f_back
    code = frame.f_code
    if code.co_name == "__new__" and "_make_subclass" in code.co_names and code is not nn.Parameter.__new__.__code__:
        return frame.f_locals[code.co_varnames[0]]
    return None
