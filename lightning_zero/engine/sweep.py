"""Makes every parameter that can be sharded a sharded one, wherever and whenever it was made."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from lightning_zero import torch_internals as internals
from lightning_zero.errors import RanksDisagree
from lightning_zero.runtime.world import World
from lightning_zero.sharding.adoption import adopt, can_shard, report_device
from lightning_zero.sharding.tensor import ShardedTensor, become


def named_parameters(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """Each parameter once, under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in modules.items():
        for name, parameter in module.named_parameters(prefix):
            found.setdefault(id(parameter), (name, parameter))
    return dict(found.values())


def sweep(world: World, modules: Mapping[str, nn.Module], place: torch.device) -> dict[str, ShardedTensor]:
    """Collective. Returns the sharded parameters, which now report the world's device."""
    parameters, target = named_parameters(modules), world.device.target
    ignored = {name for module in modules.values() for name in internals.names_ignored_by_ddp(module)}
    _refuse_unusable(parameters, ignored)
    _require_same_model(world, {name: each for name, each in parameters.items() if name not in ignored})
    _undo_misfits(modules, parameters)
    addresses = Counter(_address(each) for each in parameters.values() if can_shard(each))
    for name, parameter in parameters.items():
        if isinstance(parameter, ShardedTensor):
            report_device(parameter, target)
        # Two parameters over one memory would be two shards.
        elif can_shard(parameter) and name not in ignored and addresses[_address(parameter)] <= 1:
            grad = parameter.grad
            if not adopt(world, parameter, name, place, target):
                raise RanksDisagree(
                    f"The ranks hold the parameter {name} on different devices or in different layouts."
                )
            parameter.grad = None if grad is None else grad.to(target)
    return {name: each for name, each in parameters.items() if isinstance(each, ShardedTensor)}


def _address(parameter: Tensor) -> Any:
    return parameter.data_ptr() if parameter.numel() else id(parameter)


def _refuse_unusable(parameters: Mapping[str, Tensor], ignored: set[str]) -> None:
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise RuntimeError(f"{name} has no shape yet. Run one batch through lazy modules in `configure_model`.")
        if parameter.is_meta:
            raise RuntimeError(
                f"{name} is on the meta device and has no values. Build it normally in `configure_model`, "
                "where each parameter is sharded as it is made."
            )
        if name in ignored and isinstance(parameter, ShardedTensor):
            raise RuntimeError(
                f"{name} is marked to differ between ranks, but `configure_model` shards what it builds. "
                "Create it in `__init__` or `setup`."
            )


def _require_same_model(world: World, parameters: Mapping[str, Tensor]) -> None:
    described = [
        f"{name} {tuple(each.shape)} {each.dtype}"
        + (f" (shard {each.shard.id})" if type(each) is ShardedTensor else "")
        for name, each in parameters.items()
    ]
    if world.size == 1 or len(set(world.meet("the model check", zlib.crc32(" ".join(described).encode())))) == 1:
        return
    models = world.exchange(described, "the models that differ")
    for row in zip_longest(*models, fillvalue="nothing more"):
        if others := [rank for rank, each in enumerate(row) if each != row[0]]:
            raise RanksDisagree(
                f"The ranks built different models: rank 0 has {row[0]} where rank {others[0]} has {row[others[0]]}. "
                "Build the same layers, in the same order, on every rank."
            )


def _undo_misfits(modules: Mapping[str, nn.Module], parameters: Mapping[str, Tensor]) -> None:
    """Buffers, and parameters that are part of a shard or share one, become plain with their aliasing intact."""
    users = defaultdict(list)
    for parameter in parameters.values():
        if isinstance(parameter, ShardedTensor):
            users[parameter.source].append(parameter)
    for source, sharing in users.items():
        if len(sharing) > 1 or not sharing[0].covers_shard():
            source.freeze(sharing[0].device)
            for parameter in sharing:
                become(parameter, parameter.borrow())
    for module in (each for root in modules.values() for each in root.modules()):
        buffers = internals.own_buffers(module)
        buffers.update({name: each.whole() for name, each in buffers.items() if isinstance(each, ShardedTensor)})
