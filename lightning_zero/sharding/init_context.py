"""Shards each parameter as it is made, so that no rank ever holds the whole model."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero import torch_internals as internals
from lightning_zero.runtime.world import World
from lightning_zero.sharding.adoption import adopt, can_shard
from lightning_zero.sharding.tensor import ShardedTensor, announce_plain


class _Watched(dict[str, Any]):
    """A module's table of parameters while some are on the meta device. `to_empty` fills it and calls no hook."""

    def __setitem__(self, name: str, parameter: Any) -> None:
        super().__setitem__(name, parameter)
        if parameter is not None:
            announce_plain(parameter)


def stop_watching(module: nn.Module) -> None:
    if isinstance(table := internals.own_parameters(module), _Watched):
        internals.set_own_parameters(module, dict(table))


class _Builder:
    def __init__(self, world: World, place: torch.device, on_growth: Callable[[int], None]) -> None:
        self._world, self._place, self._on_growth = world, place, on_growth
        self._thread = threading.current_thread()
        self._waiting: list[tuple[weakref.ref[Tensor], str]] = []

    def on_registered(self, module: nn.Module, name: str, parameter: Tensor) -> None:
        if parameter.is_meta and type(table := internals.own_parameters(module)) is dict:
            internals.set_own_parameters(module, _Watched(table))
        self.offer(parameter, f"{type(module).__name__}.{name}")

    def offer(self, parameter: Tensor, name: str = "a copy") -> None:
        if threading.current_thread() is self._thread and can_shard(parameter):
            self._waiting.append((weakref.ref(parameter), name))
            self.shard_waiting()

    def shard_waiting(self) -> None:
        """A parameter waits while another tensor shares its memory, since that one may yet be used to fill it."""
        waiting, self._waiting = self._waiting, []
        for reference, name in waiting:
            parameter = reference()
            if parameter is None or not can_shard(parameter):
                continue
            if internals.storage_users(parameter) > 1:
                self._waiting.append((reference, name))
            elif adopt(self._world, parameter, name, self._place):
                self._on_growth(parameter.nbytes // self._world.size)


@contextmanager
def sharded_init(world: World, place: torch.device, on_growth: Callable[[int], None]) -> Iterator[None]:
    """Collective. Slices go to `place`, and `on_growth` hears how many bytes each adds. Patches no class."""
    if ShardedTensor.building:
        yield
        return
    builder = _Builder(world, place, on_growth)
    with ExitStack() as stack:
        ShardedTensor.building = True
        stack.callback(setattr, ShardedTensor, "building", False)
        stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(builder.on_registered))
        ShardedTensor.on_plain_parameter.append(builder.offer)
        stack.callback(ShardedTensor.on_plain_parameter.remove, builder.offer)
        # Otherwise `from_pretrained` reads weights ahead, on threads, faster than they are sharded.
        if "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ:
            os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
            stack.callback(os.environ.pop, "HF_DEACTIVATE_ASYNC_LOAD", None)
        yield
        builder.shard_waiting()
        world.meet("the end of configure_model")
