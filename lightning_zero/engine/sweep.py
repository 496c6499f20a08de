"""Makes every parameter that can be sharded a sharded one, wherever and whenever it was made."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest

import torch
from torch import Tensor, nn

from lightning_zero import torch_internals as internals
from lightning_zero.engine import aliases
from lightning_zero.errors import RanksDisagree
from lightning_zero.runtime.world import World
from lightning_zero.sharding.adoption import adopt, can_shard, report_device
from lightning_zero.sharding.init_context import stop_watching
from lightning_zero.sharding.tensor import ShardedTensor, become


def named_parameters(modules: Mapping[str, nn.Module]) -> dict[str, Tensor]:
    """Each parameter once, under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in modules.items():
        for name, parameter in module.named_parameters(prefix):
            found.setdefault(id(parameter), (name, parameter))
    return dict(found.values())


def sweep(world: World, modules: Mapping[str, nn.Module], place: torch.device) -> dict[str, ShardedTensor]:
    """Collective. Returns the sharded parameters, which now report the world's device.

    The first module is the model. The others are copies of it, and stay whole if only some ranks have them.
    """
    parameters, target = named_parameters(modules), world.device.target
    ignored = {name for module in modules.values() for name in internals.names_ignored_by_ddp(module)}
    ignored |= _uneven(world, named_parameters(dict(list(modules.items())[1:])))
    members = list(dict.fromkeys(each for root in modules.values() for each in root.modules()))
    for module in members:
        stop_watching(module)
    _refuse_spread(members)
    _refuse_unusable(parameters, ignored)
    common = {name: each for name, each in parameters.items() if name not in ignored}
    _require_same_model(world, common)
    _unshard_disputed(world, list(common.values()))
    buffers = [buffer for module in members for buffer in module.buffers(recurse=False)]
    aliases.undo_misfits(list(parameters.values()), buffers)
    # Moving to another device parts tensors that share memory, here as under DDP.
    whole = aliases.overlapping(each for each in (*parameters.values(), *buffers) if each.device == target)
    whole |= _keep_scripted_whole(members)
    views = aliases.plain_views((each for each in parameters.values() if id(each) not in whole), target)
    for name, parameter in parameters.items():
        if isinstance(parameter, ShardedTensor):
            report_device(parameter, target)
        elif can_shard(parameter) and name not in ignored and id(parameter) not in whole:
            grad, values = parameter.grad, parameter.detach()
            if not adopt(world, parameter, name, place, target):
                raise RanksDisagree(
                    f"The ranks hold the parameter {name} on different devices or in different layouts."
                )
            parameter.grad = None if grad is None else grad.to(target)
            aliases.redirect(views.get(values.untyped_storage().data_ptr(), ()), values, parameter)  # type: ignore[arg-type]
    return {name: each for name, each in parameters.items() if isinstance(each, ShardedTensor)}


def leaving_out_uneven(world: World, model: nn.Module) -> AbstractContextManager:
    """Collective. What only some ranks have added to a model since training began stays theirs, as under DDP."""
    return internals.ignored_by_ddp(model, _uneven(world, dict((*model.named_parameters(), *model.named_buffers()))))


def _uneven(world: World, names: Iterable[str]) -> set[str]:
    """Those of this rank's names that some rank lacks."""
    names = list(names)
    return set(names) - set(names).intersection(*_if_ranks_differ(world, names))


def _refuse_spread(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if len(places := set(map(str, (vars(module).get("hf_device_map") or {}).values()))) > 1 or "disk" in places:
            raise RuntimeError(
                f"This {type(module).__name__} has a `device_map` that spreads it over {', '.join(sorted(places))}, "
                "but every rank runs the whole model. Drop `device_map`; `offload=True` saves the memory."
            )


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
    models = _if_ranks_differ(world, [f"{name} {tuple(each.shape)} {each.dtype}" for name, each in parameters.items()])
    for row in zip_longest(*models, fillvalue="nothing more"):
        if others := [rank for rank, each in enumerate(row) if each != row[0]]:
            raise RanksDisagree(
                f"The ranks built different models: rank 0 has {row[0]} where rank {others[0]} has {row[others[0]]}. "
                "Build the same layers, in the same order, on every rank."
            )


def _unshard_disputed(world: World, parameters: Sequence[Tensor]) -> None:
    """Ranks that took different ways to one model, as when one alone loads it, have sharded different things."""
    shards = [
        f"{each.shard.id} {each.window} {each.covers_shard()}" if type(each) is ShardedTensor else ""
        for each in parameters
    ]
    if not (reports := _if_ranks_differ(world, shards)):
        return
    disputed = [each for each, *row in zip(parameters, *reports, strict=True) if len(set(row)) > 1]
    # Only rank 0's values count. No rank lets go of a shard before rank 0 has read it.
    wholes = [
        (each, each.whole() if world.rank == 0 else torch.empty_like(each))
        for each in disputed
        if isinstance(each, ShardedTensor)
    ]
    world.meet("rank 0's weights")
    for parameter, whole in wholes:
        become(parameter, whole)


def _if_ranks_differ(world: World, lines: list[str]) -> list[list[str]]:
    """Each rank's lines, or nothing if all have the same."""
    if world.size == 1 or len(set(world.meet("the model check", zlib.crc32("\n".join(lines).encode())))) == 1:
        return []
    return world.exchange(lines, "the models that differ")


def _keep_scripted_whole(modules: Iterable[nn.Module]) -> set[int]:
    """TorchScript holds its parameters in C++, where they cannot turn into other tensors. Returns their ids."""
    kept = set()
    for module in (each for each in modules if isinstance(each, torch.jit.ScriptModule)):
        for name, parameter in module.named_parameters(recurse=False):
            if isinstance(parameter, ShardedTensor):
                become(parameter, parameter.whole())
                setattr(module, name, parameter)
            kept.add(id(parameter))
    return kept
