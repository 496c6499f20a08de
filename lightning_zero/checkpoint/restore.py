"""Loads a checkpoint on all ranks, each reading its own slices. Every function here is collective."""

import os
from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.places import PathLike, Place
from lightning_zero.checkpoint.reader import as_checkpoint, open_checkpoint
from lightning_zero.checkpoint.saver import current_saver
from lightning_zero.checkpoint.stored_tensor import DataAssignment, StoredTensor, loaded
from lightning_zero.runtime.world import current_world
from lightning_zero.sharding.tensor import ShardedTensor, empty_sharded_like

_LIKE_THE_PARAMETER = {"exp_avg", "momentum_buffer"}


def link_destination(path: str) -> str:
    place = Place.of(path)
    return os.path.join(os.path.dirname(path), os.readlink(place.path)) if place.is_link else path


def read_on_all_ranks(path: PathLike, weights_only: bool = True) -> dict[str, Any]:
    """`read_checkpoint` of rank 0's `path`, after making sure that each rank's copy is of the same save."""
    world, saver = current_world(), current_saver()
    saver.finish()
    path = os.fspath(path)
    path, destination = world.exchange([path, link_destination(path)], "load_checkpoint")[0]
    # Lightning makes a link on rank 0's disk only.
    own = destination if destination != path and os.path.exists(destination) else path
    source = saver.together(lambda: open_checkpoint(own), f"Opening {path}")
    identities = world.exchange(source.identity, "load_checkpoint")
    if others := [rank for rank, identity in enumerate(identities) if identity != identities[0]]:
        raise CheckpointError(
            f"{path} is another checkpoint for ranks {others} than for rank 0. Copy the one you want to every node."
        )
    return saver.together(lambda: as_checkpoint(source.load(weights_only), path), f"Reading {path}")


def restore_module(module: Module, state: Mapping[str, Any], strict: bool, path: PathLike) -> Any:
    """`module.load_state_dict`, with an error that is the same on all ranks and names `path`."""

    def load() -> Any:
        try:
            with current_world().lockstep("loading weights"), DataAssignment():
                return module.load_state_dict(state, strict=strict)
        except RuntimeError as error:
            raise CheckpointError(f"The weights in {path} cannot be loaded. {error}") from error

    return current_saver().together(load, "Loading weights")


def restore_optimizer(optimizer: Optimizer, state: Mapping[str, Any], path: PathLike) -> None:
    """`optimizer.load_state_dict`, keeping only this rank's slice of the state that is shaped like its parameter."""

    def load() -> None:
        ours = [group["params"] for group in optimizer.param_groups]
        theirs = [group["params"] for group in state["param_groups"]]
        if list(map(len, ours)) != list(map(len, theirs)):
            raise CheckpointError(
                f"The optimizer in {path} has groups of {list(map(len, theirs))} parameters, and this one has "
                f"{list(map(len, ours))}. To start a new optimizer, load the weights alone."
            )
        parameters = dict(zip(chain(*theirs), chain(*ours), strict=True))
        # All shards are made before any is read, so that a read that fails on one rank leaves the ranks alike.
        copies: list[tuple[Tensor, Tensor]] = []
        sliced = {index: _slices(entry, parameters.get(index), copies, path) for index, entry in state["state"].items()}
        for target, stored in copies:
            target.copy_(stored)
        optimizer.load_state_dict(loaded({**state, "state": sliced}))

    current_saver().together(current_world().lockstep("loading an optimizer")(load), "Loading the optimizer")


def _slices(entry: Any, parameter: Tensor | None, copies: list[tuple[Tensor, Tensor]], path: PathLike) -> Any:
    if parameter is None or not isinstance(entry, dict):
        return entry

    def sliced(name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or name == "step":
            return value
        if name in _LIKE_THE_PARAMETER and value.shape != parameter.shape:
            raise CheckpointError(
                f"The optimizer in {path} has {name} of shape {tuple(value.shape)} for a parameter of shape "
                f"{tuple(parameter.shape)}. It was saved from another model, or with the parameters in another order."
            )
        if (
            not (isinstance(value, StoredTensor) and isinstance(parameter, ShardedTensor))
            or value.shape != parameter.shape
        ):
            return value
        copies.append((empty_sharded_like(parameter, value.dtype), value))
        return copies[-1][0]

    return {name: sliced(name, value) for name, value in entry.items()}
