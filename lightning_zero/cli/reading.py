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


def weights_in(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A file of bare weights is its own state dict."""
    return checkpoint.get("state_dict", checkpoint)


def tie(tensor: Tensor) -> Hashable:
    """Equal for tied tensors."""
    data = tensor.source if isinstance(tensor, StoredTensor) else tensor
    return id(data), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def distinct_tensors(values: Mapping[str, Any]) -> list[Tensor]:
    return list({tie(each): each for each in values.values() if isinstance(each, Tensor)}.values())
