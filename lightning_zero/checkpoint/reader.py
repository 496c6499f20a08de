"""The one place where a checkpoint's format is recognised."""

import os
from typing import Any

import fsspec

from lightning_zero.checkpoint.errors import CheckpointError, CheckpointNotFound, parsing
from lightning_zero.checkpoint.foreign.deepspeed import DeepSpeedFolder
from lightning_zero.checkpoint.foreign.fsdp import FsdpFolder
from lightning_zero.checkpoint.formats import LegacyFile, ShardedFolder, ZipFile
from lightning_zero.checkpoint.manifest import INDEX, PART
from lightning_zero.checkpoint.places import PathLike, Place
from lightning_zero.checkpoint.source import Source

# To read another format, subclass `Source` and list it here.
FORMATS: tuple[type[Source], ...] = (ZipFile, ShardedFolder, LegacyFile, DeepSpeedFolder, FsdpFolder)


def format_of(place: Place) -> type[Source] | None:
    return next((each for each in FORMATS if each.recognises(place)), None)


def open_checkpoint(path: PathLike) -> Source:
    place = Place.of(path)
    if fsspec.utils.get_protocol(os.fspath(path)) in ("http", "https"):  # a web server need not serve ranges
        place = Place.of(fsspec.open_local(f"simplecache::{path}"))
    if kind := format_of(place):
        with parsing(str(place)):
            return kind(place)
    if place.is_file():
        raise CheckpointError(f"{place} is damaged or is not a checkpoint: it does not begin like a torch.save file.")
    if any(PART.fullmatch(child.name) for child in place.children()):
        raise CheckpointError(f"{place} is incomplete: it has parts of a sharded checkpoint, but no {INDEX}.")
    if place.is_folder():
        raise CheckpointError(f"{place} is a folder, but not a checkpoint: it has no {INDEX}.")
    link = f" It is a link to {place.resolved()}." if place.is_link else ""
    raise CheckpointNotFound(f"Checkpoint not found: {place} does not exist.{link}")


def read_checkpoint(path: PathLike, weights_only: bool = True) -> dict[str, Any]:
    """Opens a checkpoint of any format. Its tensors are `StoredTensor`s, which are read when they are used."""
    return as_checkpoint(open_checkpoint(path).load(weights_only), path)


def as_checkpoint(checkpoint: Any, path: PathLike) -> dict[str, Any]:
    if not isinstance(checkpoint, dict):
        raise CheckpointError(f"{path} is not a checkpoint: it holds a {type(checkpoint).__name__}, not a dictionary.")
    return checkpoint
