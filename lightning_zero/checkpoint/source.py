"""What every checkpoint format offers once it is open."""

from abc import ABC, abstractmethod
from typing import Any

from lightning_zero.checkpoint.manifest import Manifest
from lightning_zero.checkpoint.packing import Packed, pack
from lightning_zero.checkpoint.places import Place


class Source(ABC):
    """An open checkpoint. Opening one finds missing and truncated files, and reads no tensor data."""

    manifest: Manifest | None = None

    def __init__(self, place: Place) -> None:
        self.place = place

    @staticmethod
    @abstractmethod
    def recognises(place: Place) -> bool:
        """Whether `place` is meant to be of this format. It may still be damaged."""

    @abstractmethod
    def load(self, weights_only: bool) -> dict[str, Any]:
        """The dictionary that `torch.load` would give for an ordinary checkpoint, with `StoredTensor`s in it."""

    def packed(self, weights_only: bool) -> Packed:
        return pack(self.load(weights_only))

    @property
    def saved_at(self) -> float:
        return self.manifest.saved_at if self.manifest else self.place.modified()

    @property
    def identity(self) -> str:
        """Equal for two copies of one save."""
        return self.manifest.save_id if self.manifest else str(self.place.fs.du(self.place.path))
