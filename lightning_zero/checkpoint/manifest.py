"""The description of a checkpoint that is stored in it, as JSON."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_zero.checkpoint.errors import CheckpointError

FORMAT_VERSION = 1
LAYOUTS = ("file", "sharded")
MANIFEST = "lightning_zero.json"
PICKLE = "data.pkl"
INDEX = "index.zip"
SAVE_ID = "[0-9a-f]{16}"
PART = re.compile(rf"rank-\d+-({SAVE_ID})\.part")


def new_save_id() -> str:
    return secrets.token_hex(8)


def part_name(save_id: str, rank: int) -> str:
    return f"rank-{rank:05}-{save_id}.part"


class Checked(NamedTuple):
    """A piece as the manifest lists it. Its position follows from the sizes of those before it."""

    rank: int
    size: int
    crc: int


@dataclass(frozen=True)
class Manifest:
    layout: str
    save_id: str
    saved_at: float
    world_size: int
    storages: list[list[Checked]]

    def records(self, pickle: bytes) -> dict[str, bytes]:
        """Every record of an archive except for the tensor data."""
        text = json.dumps({"format_version": FORMAT_VERSION, **vars(self)}, separators=(",", ":"))
        return {PICKLE: pickle, "byteorder": b"little", "version": b"3\n", MANIFEST: text.encode()}

    @classmethod
    def parse(cls, data: bytes, path: str) -> "Manifest":
        fields = json.loads(data)
        version = fields.pop("format_version")
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"{path} has checkpoint format version {version}, and this lightning-zero reads version "
                f"{FORMAT_VERSION}. Upgrade lightning-zero to open it."
            )
        storages = [[Checked(*piece) for piece in pieces] for pieces in fields.pop("storages")]
        manifest = cls(**fields, storages=storages)
        if not manifest._is_sound():
            raise CheckpointError(f"{path} is damaged: its manifest holds an impossible name or size.")
        return manifest

    def _is_sound(self) -> bool:
        def is_count(value: Any) -> bool:
            return type(value) is int and value >= 0

        pieces = [piece for storage in self.storages for piece in storage]
        return (
            self.layout in LAYOUTS
            and re.fullmatch(SAVE_ID, self.save_id) is not None
            and type(self.saved_at) is float
            and is_count(self.world_size)
            and all(all(map(is_count, piece)) and piece.size > 0 and piece.rank < self.world_size for piece in pieces)
        )
