"""Readers of the two layouts, and of files that `torch.save` wrote."""

import pickle
from collections import Counter
from hashlib import sha256
from typing import Any

import torch

from lightning_zero.checkpoint.archive import MAGIC, Archive
from lightning_zero.checkpoint.errors import CheckpointError, parsing
from lightning_zero.checkpoint.manifest import INDEX, MANIFEST, PICKLE, Manifest, part_name
from lightning_zero.checkpoint.packing import Packed
from lightning_zero.checkpoint.places import OpenFile, Place
from lightning_zero.checkpoint.source import Source
from lightning_zero.checkpoint.storages import Extent, FileStorage
from lightning_zero.checkpoint.unpickling import unpickle, untrusted


def _starts_with(place: Place, magic: bytes) -> bool:
    return place.is_file() and place.fs.cat_file(place.path, start=0, end=len(magic)) == magic


def record_storages(archive: Archive) -> dict[str, FileStorage]:
    """The storages of a zip that `torch.save` wrote, by key."""
    return {
        name.removeprefix("data/"): FileStorage([Extent(archive.file, record.offset, record.size, archive.crc(name))])
        for name, (record, _) in archive.records.items()
        if name.startswith("data/")
    }


class ZipFile(Source):
    """The "file" layout, or any other zip from `torch.save`, such as DDP's checkpoints."""

    @staticmethod
    def recognises(place: Place) -> bool:
        return _starts_with(place, MAGIC)

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.archive = archive = Archive(OpenFile(self._archive_place()))
        if MANIFEST in archive.records or archive.looks_like_ours():
            self.manifest = Manifest.parse(archive.read(MANIFEST), str(archive.file.place))
            archive.check_framing()
            archive.read("version")
        if "byteorder" in archive.records and archive.read("byteorder") != b"little":
            raise CheckpointError(f"{place} was saved on a big-endian machine, which is not supported.")
        self.pickle = archive.read(PICKLE)
        self.storages = self._find_storages()

    def _archive_place(self) -> Place:
        return self.place

    def _find_storages(self) -> dict[str, FileStorage]:
        file, storages = self.archive.file, {}
        if self.manifest is None:
            return record_storages(self.archive)
        if self.manifest.layout != "file":
            raise CheckpointError(f"{self.place} is the index of a sharded checkpoint. Pass the folder that holds it.")
        for key, pieces in enumerate(self.manifest.storages):
            record, _ = self.archive.records[f"data/{key}"]
            extents, offset = [], record.offset
            for piece in pieces:
                extents.append(Extent(file, offset, piece.size, piece.crc))
                offset += piece.size
            if offset != record.offset + record.size:
                raise CheckpointError(f"{self.place} is damaged: its manifest does not match its records.")
            storages[str(key)] = FileStorage(extents)
        return storages

    @property
    def identity(self) -> str:
        crcs = [crc for _, crc in self.archive.records.values()]
        return super().identity if self.manifest else sha256(repr(crcs).encode()).hexdigest()

    def load(self, weights_only: bool) -> dict[str, Any]:
        with parsing(str(self.place)):
            return unpickle(self.pickle, self.storages, weights_only, str(self.place))

    def packed(self, weights_only: bool) -> Packed:
        # The pickle is copied as it is, so nothing in it needs to be trusted or importable.
        if self.manifest is None:
            return super().packed(weights_only)
        return Packed(self.pickle, list(self.storages.values()))


class ShardedFolder(ZipFile):
    """The "sharded" layout: an index that holds the pickle and the manifest, and a part for each rank."""

    @staticmethod
    def recognises(place: Place) -> bool:
        return (place / INDEX).is_file()

    def _archive_place(self) -> Place:
        return self.place / INDEX

    def _find_storages(self) -> dict[str, FileStorage]:
        if self.manifest is None or self.manifest.layout != "sharded":
            raise CheckpointError(f"{self.place / INDEX} is not the index of a sharded checkpoint.")
        ranks = sorted({piece.rank for pieces in self.manifest.storages for piece in pieces})
        places = {rank: self.place / part_name(self.manifest.save_id, rank) for rank in ranks}
        present = {child.name for child in self.place.children()}
        if missing := [f"{place.name} (rank {rank})" for rank, place in places.items() if place.name not in present]:
            raise CheckpointError(f"{self.place} is incomplete: it lacks {', '.join(missing)}.")
        files, storages = {rank: OpenFile(place) for rank, place in places.items()}, {}
        used: Counter[int] = Counter()
        for key, pieces in enumerate(self.manifest.storages):
            extents = []
            for rank, size, crc in pieces:
                extents.append(Extent(files[rank], used[rank], size, crc))
                used[rank] += size
            storages[str(key)] = FileStorage(extents)
        for rank, file in files.items():
            if file.size != used[rank]:
                raise CheckpointError(f"{file.place} is truncated or damaged: {file.size} bytes, not {used[rank]}.")
        return storages


class LegacyFile(Source):
    """What `torch.save` wrote before it used zips. It has no checksums and is loaded whole."""

    @staticmethod
    def recognises(place: Place) -> bool:
        return _starts_with(place, pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2))

    def load(self, weights_only: bool) -> dict[str, Any]:
        with parsing(str(self.place)), self.place.fs.open(self.place.path, "rb") as file:
            try:
                return torch.load(file, map_location="cpu", weights_only=weights_only)
            except pickle.UnpicklingError as error:
                raise untrusted(str(self.place), error) from error
