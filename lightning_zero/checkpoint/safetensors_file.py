"""Writes a safetensors file a block at a time. The library's own writer needs every tensor in memory."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import torch
from torch import Tensor

from lightning_zero.checkpoint import staging
from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.places import PathLike, Place
from lightning_zero.checkpoint.views import Elements

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in tensors.items():
        offsets = [start, start := start + tensor.nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


@contextmanager
def _committed(target: Place) -> Iterator[IO[bytes]]:
    if not target.is_local:
        with target.create() as upload:
            yield upload
        return
    staging.check_replaceable(target)
    with staging.claim(target.parent, save_id := secrets.token_hex(8), 0) as staged:
        staging.sweep(target.parent, save_id)
        with staged.create() as file:
            yield file
        staging.replace(staged, target)


def write_safetensors(tensors: Mapping[str, Any], target: PathLike, advance: Callable[[int], object]) -> None:
    """Writes atomically, and tells `advance` of the bytes. The format has no sharing, so tied weights are repeated."""
    for name, value in tensors.items():
        if not isinstance(value, Tensor) or value.dtype not in _DTYPE_NAMES or value.layout is not torch.strided:
            raise CheckpointError(f"safetensors holds only dense tensors, and {name!r} is not one. Write a .ckpt.")
    # With the widest first, every tensor is aligned to its element size.
    tensors = dict(sorted(tensors.items(), key=lambda item: -item[1].itemsize))
    with _committed(Place.of(target)) as file:
        file.write(_header(tensors))
        for tensor in tensors.values():
            for block in Elements(tensor).blocks():
                file.write(block)
                advance(len(block))
