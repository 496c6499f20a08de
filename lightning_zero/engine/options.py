"""What the user chose, checked before anything starts."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal

from torch import nn

_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b\s*", re.IGNORECASE)


class Offload(Enum):
    NOTHING = "nothing"
    OPTIMIZER = "optimizer"  # the device keeps a copy of the weights between steps
    EVERYTHING = "everything"


@dataclass(frozen=True)
class Options:
    stage: int = 3
    offload: Offload = Offload.NOTHING
    gpu_cache: int | Literal["auto"] = 0
    recomputed: tuple[type[nn.Module], ...] = ()
    master_weights: bool = False

    @classmethod
    def parse(cls, stage: Any, offload: Any, gpu_cache: Any, recomputed: Any, master_weights: Any) -> "Options":
        if type(stage) is not int or stage not in (1, 2, 3):
            raise ValueError(
                f"stage must be 1, 2 or 3, not {stage!r}. Stage 3 saves the most memory; for none, use strategy='ddp'."
            )
        if not isinstance(offload, bool) and offload != "optimizer":
            raise ValueError(f"offload must be False, 'optimizer' or True, not {offload!r}.")
        if not isinstance(master_weights, bool):
            raise TypeError(f"master_weights must be True or False, not {master_weights!r}.")
        cache = _parse_cache(gpu_cache)
        if cache and not offload:
            raise ValueError("Without offload, everything is on the GPU already. Add offload=True, or drop gpu_cache.")
        kind = {False: Offload.NOTHING, "optimizer": Offload.OPTIMIZER, True: Offload.EVERYTHING}[offload]
        return cls(stage, kind, cache, _parse_classes(recomputed), master_weights)


def parse_size(text: str) -> int | None:
    """The bytes in a size such as "40GB" or "1.5 TiB"."""
    if not (match := _SIZE.fullmatch(text)):
        return None
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def _parse_cache(size: Any) -> int | Literal["auto"]:
    if size == "auto":
        return "auto"
    if isinstance(size, str) and (parsed := parse_size(size)) is not None:
        return parsed
    if isinstance(size, int | float) and not isinstance(size, bool) and (size == 0 or 1 <= size < float("inf")):
        return int(size)
    raise ValueError(f"gpu_cache must be a number of bytes, a size such as '40GB', or 'auto', not {size!r}.")


def _parse_classes(classes: Any) -> tuple[type[nn.Module], ...]:
    listed = () if classes is None else tuple(classes) if isinstance(classes, Iterable) else (classes,)
    if not all(isinstance(each, type) and issubclass(each, nn.Module) for each in listed):
        raise TypeError(
            f"activation_checkpointing takes module classes, as in activation_checkpointing=[Block], not {classes!r}."
        )
    return listed


def format_bytes(size: float) -> str:
    power = next((power for power in (3, 2, 1) if size >= 1000**power), 1)
    return f"{size / 1000**power:.1f} {' kMG'[power]}B"
