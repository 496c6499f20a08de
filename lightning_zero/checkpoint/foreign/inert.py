"""What a foreign pickle gets in place of the classes that it names."""

import io
import pickle
from typing import Any

import torch


class Inert:
    """Keeps the attributes that were pickled, and does nothing with them."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


class _InertUnpickler(pickle._Unpickler):
    """The C unpickler would allocate whatever a damaged memo index asks for. So would the opcode left out here."""

    dispatch = {code: load for code, load in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]}  # noqa: RUF012

    def find_class(self, module: str, name: str) -> Any:
        value = vars(torch).get(name) if module == "torch" else None
        return value if value is torch.Size or isinstance(value, torch.dtype) else Inert


def unpickle_inertly(data: bytes) -> Any:
    """Reads a plain pickle. Only dtypes and sizes are themselves; any other class or function becomes `Inert`."""
    return _InertUnpickler(io.BytesIO(data)).load()
