"""The files of a foreign checkpoint: which must be there, and reading those that `torch.save` wrote."""

import re
from collections.abc import Callable
from itertools import islice
from typing import Any

from lightning_zero.checkpoint.archive import Archive
from lightning_zero.checkpoint.errors import CheckpointError, parsing
from lightning_zero.checkpoint.foreign.inert import Inert
from lightning_zero.checkpoint.formats import record_storages
from lightning_zero.checkpoint.manifest import PICKLE
from lightning_zero.checkpoint.places import OpenFile, Place
from lightning_zero.checkpoint.unpickling import unpickle

_DEEPSPEED_CLASS = re.compile(rb"c(deepspeed[\w.]*)\n([\w.]+)\n")
_MOST_NAMED = 16


def require_files(folder: Place, count: int, name_of: Callable[[int], str], label: Callable[[int], str] = str) -> None:
    """Raises unless `folder` holds `count` files. `label` gives the rank that wrote each."""
    present = {child.name for child in folder.children()}
    lacking = (f"{name_of(each)} (rank {label(each)})" for each in range(count) if name_of(each) not in present)
    if missing := list(islice(lacking, _MOST_NAMED + 1)):
        listed = ", ".join(missing[:_MOST_NAMED]) + (" and more" if len(missing) > _MOST_NAMED else "")
        raise CheckpointError(f"{folder} is incomplete: it lacks {listed}. Copy every node's files into one folder.")


class FilePart(OpenFile):
    """A range of an open file, read as if it were a file."""

    def __init__(self, whole: OpenFile, start: int, size: int) -> None:
        self.place, self.size, self._whole, self._start = whole.place, size, whole, start

    def fill(self, buffer: memoryview, offset: int) -> None:
        self._whole.fill(buffer, self._start + offset)

    def read_many(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        return self._whole.read_many([(self._start + offset, size) for offset, size in ranges])


def load_saved(file: OpenFile, weights_only: bool) -> Any:
    """Like `torch.load`, with the tensors left in the file and DeepSpeed's objects made inert."""
    with parsing(str(file.place)):
        archive = Archive(file)
        data = archive.read(PICKLE)
        stand_ins = {b".".join(name).decode(): Inert for name in _DEEPSPEED_CLASS.findall(data)}
        return unpickle(data, record_storages(archive), weights_only, str(file.place), stand_ins, detach=True)
