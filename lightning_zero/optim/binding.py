"""Attaches to the user's own optimizer through its hooks. Its step then runs in lockstep, on slices."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero import torch_internals as internals
from lightning_zero.engine.engine import Engine
from lightning_zero.optim import masters
from lightning_zero.optim.consensus import Consensus
from lightning_zero.optim.fused import FusedStep
from lightning_zero.optim.recipes import recipe_for
from lightning_zero.optim.updates import Updater
from lightning_zero.sharding.adoption import report_device
from lightning_zero.sharding.tensor import ShardedTensor, empty_sharded_like

# Their state is quantised in blocks that run across slices, by kernels that take raw pointers.
_QUANTISING_PACKAGES = "bitsandbytes", "torchao"
_ALREADY_DISTRIBUTED = "torch.distributed.optim", "deepspeed", "apex"


def steppers(optimizers: Iterable[Any]) -> list[Optimizer]:
    """The optimizers and those that they wrap, less any that has no hooks for want of `Optimizer.__init__`."""
    found = list(dict.fromkeys(optimizers))
    for optimizer in found:
        _refuse_unsupported(optimizer)
        found += [each for each in _wrapped_by(optimizer) if each not in found]
    return [each for each in found if {"param_groups", "_optimizer_step_pre_hooks"} <= vars(each).keys()]


def _wrapped_by(optimizer: Any) -> list[Optimizer]:
    return list({each: None for each in vars(optimizer).values() if isinstance(each, Optimizer)})


def _refuse_unsupported(optimizer: Optimizer) -> None:
    name, modules = type(optimizer).__name__, [kind.__module__ for kind in type(optimizer).__mro__]
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise TypeError("ZeroStrategy makes sparse gradients dense, which SparseAdam refuses. Use torch.optim.Adam.")
    if any(module.startswith(_QUANTISING_PACKAGES + _ALREADY_DISTRIBUTED) for module in modules):
        raise TypeError(
            f"{name} manages its state in a way that cannot be sharded. Use torch.optim.AdamW: ZeroStrategy shards "
            "and fuses it, and offload=True takes its state off the GPU."
        )


class Binding:
    def __init__(self, optimizer: Optimizer, engine: Engine, updater: Updater) -> None:
        self._optimizer, self._engine = optimizer, engine
        self._consensus = Consensus(optimizer, engine.world)
        self._scope = ExitStack()
        self._depth = 0  # a subclass's step runs the hooks again when it calls its parent's
        self._loaded: dict[Tensor, dict[str, Tensor]] = {}
        recipe = recipe_for(optimizer)
        self._fused = recipe and FusedStep(optimizer, recipe, engine, updater)
        if self._fused:
            internals.filter_step_groups(optimizer, self._fused.take)
        self._handles = [
            optimizer.register_step_pre_hook(self._before_step),
            internals.add_first_post_hook(optimizer, self._after_step),
            optimizer.register_load_state_dict_pre_hook(self._before_load),
            optimizer.register_load_state_dict_post_hook(self._after_load, prepend=True),
        ]

    def _before_step(self, _: Optimizer, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._depth += 1
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if self._depth > 1:
            return None
        if not callable(closure):
            self._enter()
            return None
        wrapped = partial(self._run_closure, closure)
        return ((args[0], wrapped, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": wrapped})

    def _run_closure(self, closure: Any) -> Any:
        """Forward and backward run in here, and ranks may differ in them."""
        self._scope.close()
        result = closure()
        self._enter()
        return result

    def _enter(self) -> None:
        world = self._engine.world
        self._scope.enter_context(self._consensus.lockstep("the optimizer step"))
        self._scope.enter_context(world.uninterrupted())
        if self._engine.options.master_weights and not _wrapped_by(self._optimizer):  # the inner one keeps them
            fusable = self._fused.fusable if self._fused else lambda group: set()
            self._scope.enter_context(masters.standing_in(self._optimizer, fusable))

    def _after_step(self, *_: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._scope.close()
            self._engine.count_step()

    def abandon_step(self) -> None:
        self._depth = 0
        self._scope.close()

    def _before_load(self, _: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Cuts state to slices before torch would move all of it to the device."""
        numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        states, self._loaded = dict(state_dict["state"]), {}
        keeps_masters = self._engine.options.master_weights
        with self._engine.world.lockstep("loading optimizer state"):
            for number, parameter in zip(numbers, parameters, strict=False):
                if number not in states:
                    continue
                wide = keeps_masters and masters.wants_master(parameter)
                state = {
                    name: _sharded(parameter, name, value, wide)
                    for name, value in states[number].items()
                    if wide or name != masters.KEY
                }
                if wide:  # torch would round these to the parameter's dtype
                    names = [name for name, value in state.items() if isinstance(value, Tensor) and name != "step"]
                    self._loaded[parameter] = {name: state.pop(name) for name in names}
                states[number] = state
        return {**state_dict, "state": states}

    def _after_load(self, _: Optimizer) -> None:
        while self._loaded:
            parameter, state = self._loaded.popitem()
            self._optimizer.state[parameter].update({name: each.to(parameter.device) for name, each in state.items()})

    def close(self) -> None:
        self.abandon_step()
        internals.filter_step_groups(self._optimizer, None)
        for handle in self._handles:
            handle.remove()


def _sharded(parameter: Tensor, name: str, value: Any, wide: bool) -> Any:
    if not isinstance(parameter, ShardedTensor) or not isinstance(value, Tensor) or name == "step":
        return value
    # A 0-d parameter's counters have its shape too, but optimizers read those on every step.
    if value.shape != parameter.shape or not value.is_floating_point() or value.ndim == 0:
        return value
    dtype = torch.float32 if wide else parameter.dtype
    if isinstance(value, ShardedTensor) and value.covers_shard() and value.dtype is dtype:
        report_device(value, parameter.device)
        return value
    return empty_sharded_like(parameter, dtype).copy_(value)


def report_state_on(optimizer: Optimizer, device: torch.device) -> None:
    for state in optimizer.state.values():
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, ShardedTensor):
                report_device(value, device)
