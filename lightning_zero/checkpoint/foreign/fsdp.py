"""Reads the sharded folder that Lightning's `FSDPStrategy` and `ModelParallelStrategy` write."""

import re
from collections import Counter
from typing import Any

from lightning_zero.checkpoint.errors import CheckpointError, parsing
from lightning_zero.checkpoint.foreign.files import FilePart, load_saved, require_files
from lightning_zero.checkpoint.foreign.fsdp_chunks import Chunk, assembled
from lightning_zero.checkpoint.foreign.inert import unpickle_inertly
from lightning_zero.checkpoint.foreign.optimizers import numbered
from lightning_zero.checkpoint.places import OpenFile, Place
from lightning_zero.checkpoint.source import Source

_INDEX = ".metadata"
_REST = "meta.pt"  # all but the weights and the optimizers
_SHARD = re.compile(r"__(\d+)_\d+\.distcp")
_OPTIMIZER = re.compile(r"optimizer_(\d+)")


class FsdpFolder(Source):
    @staticmethod
    def recognises(place: Place) -> bool:
        names = [child.name for child in place.children()]
        return any(map(_SHARD.fullmatch, names)) or (_INDEX in names and _REST in names)

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        require_files(place, 2, (_INDEX, _REST).__getitem__, lambda _: "0")
        file = OpenFile(place / _INDEX)
        with parsing(str(file.place)):
            self._index = unpickle_inertly(file.read(0, file.size))
            self._parts = self._open_parts(self._index.storage_data)

    @property
    def saved_at(self) -> float:
        return (self.place / _REST).modified()

    def _open_parts(self, locations: dict[Any, Any]) -> dict[tuple[str, tuple[int, ...]], FilePart]:
        """The range of a shard that holds each chunk or plain value, by its name and its corner."""
        names = sorted({each.relative_path for each in locations.values()})
        ranks = [match[1] for name in names if (match := _SHARD.fullmatch(name))]
        if len(ranks) < len(names):
            raise ValueError("it names a file that is not one of its shards")
        require_files(self.place, len(names), names.__getitem__, ranks.__getitem__)
        files, parts = {name: OpenFile(self.place / name) for name in names}, {}
        used: Counter[str] = Counter()
        for key, where in locations.items():
            file = files[where.relative_path]
            if getattr(where, "transform_descriptors", None):
                raise CheckpointError(f"{file.place} is compressed or encrypted, which is not supported.")
            # Counting the bytes keeps a small file from standing for any amount of data.
            used[where.relative_path] += where.length
            if (
                min(where.offset, where.length) < 0
                or max(where.offset + where.length, used[file.place.name]) > file.size
            ):
                raise CheckpointError(f"{file.place} is truncated: it is shorter than {_INDEX} says.")
            parts[key.fqn, tuple(getattr(key, "offset", None) or ())] = FilePart(file, where.offset, where.length)
        return parts

    def _value(self, name: str, description: Any, weights_only: bool) -> Any:
        if not hasattr(description, "chunks"):
            return load_saved(self._parts[name, ()], weights_only)
        dtype, boxes = description.properties.state[0], {tuple(box.offsets): box.sizes for box in description.chunks}
        chunks = [Chunk(self._parts[name, corner], dtype, corner, shape) for corner, shape in boxes.items()]
        return assembled(chunks, dtype, description.size)

    def load(self, weights_only: bool) -> dict[str, Any]:
        with parsing(str(self.place)):
            tree = _Branch()
            for name, description in self._index.state_dict_metadata.items():
                *parents, leaf = self._index.planner_data[name]
                branch = tree
                for key in parents:
                    branch = branch.setdefault(key, _Branch())
                branch[leaf] = self._value(name, description, weights_only)
            checkpoint = load_saved(OpenFile(self.place / _REST), weights_only)
            for key, value in _plain(tree).items():
                is_optimizer = isinstance(value, dict) and "param_groups" in value
                checkpoint[key] = numbered(value.get("state", {}), value["param_groups"]) if is_optimizer else value
            return _with_trainer_keys(checkpoint) if "pytorch-lightning_version" in checkpoint else checkpoint


class _Branch(dict):
    """A dictionary or, where the keys are numbers, a list that was flattened for saving."""


def _plain(value: Any) -> Any:
    if not isinstance(value, _Branch):
        return value
    if value and all(isinstance(key, int) for key in value):
        return [_plain(value[position]) for position in range(len(value))]
    return {key: _plain(each) for key, each in value.items()}


def _with_trainer_keys(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if "state_dict" not in checkpoint:
        checkpoint["state_dict"] = checkpoint.pop("model")
    if count := sum(bool(_OPTIMIZER.fullmatch(key)) for key in checkpoint):
        checkpoint["optimizer_states"] = [checkpoint.pop(f"optimizer_{number}") for number in range(count)]
    return checkpoint
