"""What the subcommands that read a checkpoint share."""

import argparse
from collections.abc import Hashable, Mapping
from typing import Any

from torch import Tensor
from tqdm import tqdm

from lightning_zero.checkpoint.stored_tensor import StoredTensor


def add_trust(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust", action="store_true", help="run pickled code in it, as weights_only=False does")


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a checkpoint of this package, DDP, DeepSpeed or FSDP: a file, folder or URL")
    add_trust(parser)


def progress_bar(total: int, doing: str) -> tqdm:
    """It shows only on a terminal."""
    return tqdm(total=total, desc=doing, unit="B", unit_scale=True, leave=False, disable=None)


def models_in(checkpoint: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The Trainer's state dict, or those that were given to `fabric.save`. A file of bare weights is its own."""
    if "state_dict" in checkpoint:
        return {"state_dict": checkpoint["state_dict"]}
    return {name: value for name, value in checkpoint.items() if _holds_weights(value)} or {"": checkpoint}


def _holds_weights(value: Any) -> bool:
    """A module's extra state may be anything, and a dictionary of metrics holds only scalars."""
    entries = value.values() if isinstance(value, dict) else ()
    return any(isinstance(each, Tensor) and each.ndim > 0 for each in entries)


def weights_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The one model's own state dict, or else a new one in which each model's name is a prefix."""
    models = models_in(checkpoint)
    if len(models) == 1:
        return next(iter(models.values()))
    return {f"{model}.{name}": value for model, weights in models.items() for name, value in weights.items()}


def is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and "param_groups" in value


def optimizers_in(checkpoint: dict[str, Any]) -> list[dict[str, Any]]:
    return [*checkpoint.get("optimizer_states", []), *filter(is_optimizer, checkpoint.values())]


def tie(tensor: Tensor) -> Hashable:
    """Equal for tied tensors."""
    data = tensor.source if isinstance(tensor, StoredTensor) else tensor
    return id(data), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def distinct_tensors(values: Mapping[str, Any]) -> list[Tensor]:
    return list({tie(each): each for each in values.values() if isinstance(each, Tensor)}.values())
