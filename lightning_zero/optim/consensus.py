"""Each rank steps its own slices, so all must step alike. Where they would not, rank 0's step counts."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_zero import torch_internals as internals
from lightning_zero.engine.replicas import broadcast
from lightning_zero.runtime.agreement import Demand
from lightning_zero.runtime.world import World
from lightning_zero.sharding.tensor import ShardedTensor

_NONE, _SHARDED, _PLAIN = range(3)
_KINDS = {type(None): _NONE, ShardedTensor: _SHARDED}
_NUMBERS = float, int, bool


class Consensus:
    """Collective to create."""

    def __init__(self, optimizer: Optimizer, world: World) -> None:
        self._optimizer, self._world = optimizer, world
        self._id = world.register(self)
        self._is_unanimous = True

    def serve(self, demand: Demand, verb: str, *arguments: Any) -> None:
        self._is_unanimous = demand.unanimous

    @contextmanager
    def lockstep(self, label: str) -> Iterator[None]:
        """`World.lockstep`, with rank 0's gradients and settings. A digest of them rides in its meeting."""
        world = self._world
        if world.size == 1 or world.in_lockstep:
            with world.lockstep(label):
                yield
            return
        groups = self._optimizer.param_groups
        parameters: list[Tensor] = [each for group in groups for each in group["params"] if type(each) is ShardedTensor]
        kinds = [_KINDS.get(type(each.grad), _PLAIN) for each in parameters]
        settings = [_settings(group) for group in groups]
        digest = hash((*kinds, *(value for each in settings for value in each.values())))
        world.offer([(self._id, "step", digest)])
        with world.lockstep(label):
            world.offer([])
            if _PLAIN in kinds or not self._is_unanimous:
                self._follow_rank_0(parameters, kinds, settings)
            yield

    def _follow_rank_0(self, parameters: list[Tensor], kinds: list[int], settings: list[dict[str, Any]]) -> None:
        world = self._world
        all_kinds, all_settings = zip(*world.exchange([kinds, settings], "rank 0's optimizer step"), strict=True)
        if len({(len(a), len(b)) for a, b in zip(all_kinds, all_settings, strict=True)}) > 1:
            raise RuntimeError("The ranks' optimizers hold different parameters. Give every rank the same groups.")
        for group, theirs in zip(self._optimizer.param_groups, all_settings[0], strict=True):
            for name, value in theirs.items():
                if isinstance(group.get(name), Tensor):
                    group[name].fill_(value)
                else:
                    group[name] = type(group.get(name, ()))(value) if isinstance(value, list) else value
        grads = []
        for parameter, first, *others in zip(parameters, *all_kinds, strict=True):
            if first == _NONE:
                parameter.grad = None
            elif first == _PLAIN or set(others) != {_SHARDED}:
                parameter.grad = _plain_gradient(parameter, keeps_values=world.rank == 0)
                grads.append(parameter.grad)
        world.meet("rank 0's gradients")  # it may have had to gather them
        for grad in grads:
            broadcast(world, [grad])


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """The numbers in a group. Reading one from a device would wait for it."""
    found: dict[str, Any] = {}
    for name, value in group.items():
        if isinstance(value, _NUMBERS):
            found[name] = value
        elif type(value) is Tensor and value.is_cpu and value.numel() == 1:
            found[name] = value.item()
        elif name == "betas" and isinstance(value, tuple | list) and all(isinstance(each, _NUMBERS) for each in value):
            found[name] = tuple(value)
    return found


def _plain_gradient(parameter: Tensor, keeps_values: bool) -> Tensor:
    grad = parameter.grad
    if grad is None or (isinstance(grad, ShardedTensor) and not keeps_values):
        return torch.empty_strided(parameter.shape, parameter.stride(), dtype=parameter.dtype, device=parameter.device)
    grad = grad.whole() if isinstance(grad, ShardedTensor) else grad.to_dense()
    return grad if internals.is_dense(grad) else grad.contiguous()
