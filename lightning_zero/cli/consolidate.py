"""Write any checkpoint as one ordinary .ckpt or .safetensors file."""

import argparse
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from lightning_zero.checkpoint.consolidation import write_file
from lightning_zero.checkpoint.foreign.optimizers import NAMES
from lightning_zero.checkpoint.packing import pack
from lightning_zero.checkpoint.places import Place
from lightning_zero.checkpoint.reader import as_checkpoint, open_checkpoint
from lightning_zero.checkpoint.safetensors_file import write_safetensors
from lightning_zero.checkpoint.source import Source
from lightning_zero.checkpoint.storages import Storage
from lightning_zero.checkpoint.stored_tensor import StoredTensor
from lightning_zero.checkpoint.views import Elements
from lightning_zero.cli.exits import Exit, Refusal
from lightning_zero.cli.reading import add_source, is_optimizer, models_in, optimizers_in, progress_bar, tie, weights_in
from lightning_zero.engine.options import format_bytes

_DTYPES = {
    **dict.fromkeys(["float32", "fp32"], torch.float32),
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16"], torch.float16),
}
_TRAINING_STATE = "optimizer_states", "lr_schedulers", "callbacks"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("target", help="the file to write; a name that ends in .safetensors gets the weights alone")
    parser.add_argument("--weights-only", action="store_true", help="leave out optimizers, schedulers and callbacks")
    parser.add_argument("--dtype", choices=_DTYPES, help="convert the floating-point weights and buffers")
    parser.add_argument("--strip-prefix", metavar="PREFIX", help='remove this from the weights\' names, as in "model."')
    parser.add_argument("-f", "--force", action="store_true", help="replace the target if it exists")


def run(arguments: argparse.Namespace) -> None:
    source, target = open_checkpoint(arguments.source), Place.of(arguments.target)
    _check_target(source.place, target, arguments.force)
    if target.name.lower().endswith(".safetensors"):
        weights = weights_in(_edited(source, arguments))
        with progress_bar(sum(getattr(each, "nbytes", 0) for each in weights.values()), "Writing") as bar:
            write_safetensors(weights, arguments.target, bar.update)
    else:
        edits = arguments.weights_only or arguments.dtype or arguments.strip_prefix
        packed = pack(_edited(source, arguments)) if edits else source.packed(not arguments.trust)
        with progress_bar(sum(each.nbytes for each in packed.storages if isinstance(each, Storage)), "Writing") as bar:
            packed.storages = [_Counted(s, bar.update) if isinstance(s, Storage) else s for s in packed.storages]
            write_file(packed, arguments.target)
    print(f"Wrote {target} ({format_bytes(target.size())}).")


def _check_target(source: Place, target: Place, force: bool) -> None:
    if target.is_folder() and not target.is_link:
        raise Refusal(f"{target} is a folder. Name the file to write.")
    if source.resolved() == target.resolved():
        raise Refusal(f"{target} is the source itself. Write to another name.")
    if (target.is_file() or target.is_link) and not force:
        raise Refusal(f"{target} exists. Pass --force to replace it.", Exit.TARGET_EXISTS)


class _Counted(Storage):
    def __init__(self, storage: Storage, advance: Callable[[int], object]) -> None:
        super().__init__(storage.nbytes)
        self._storage, self._advance = storage, advance

    def _fill(self, buffer: memoryview, start: int) -> None:
        self._storage.fill(buffer, start)
        self._advance(len(buffer))


def _edited(source: Source, arguments: argparse.Namespace) -> dict[str, Any]:
    checkpoint = as_checkpoint(source.load(not arguments.trust), arguments.source)
    if arguments.weights_only:
        for key in [key for key, value in checkpoint.items() if key in _TRAINING_STATE or is_optimizer(value)]:
            del checkpoint[key]
    if arguments.dtype:
        _convert(models_in(checkpoint).values(), _DTYPES[arguments.dtype])
    if arguments.strip_prefix:
        _strip(checkpoint, arguments.strip_prefix)
    return checkpoint


def _convert(models: Iterable[dict[str, Any]], dtype: torch.dtype) -> None:
    converted: dict[Hashable, Tensor] = {}
    for weights, name, value in [(each, *entry) for each in models for entry in each.items()]:
        if isinstance(value, Tensor) and value.is_floating_point() and value.dtype is not dtype:
            weights[name] = converted.setdefault(tie(value), StoredTensor(Elements(value, dtype), dtype, value.shape))


def _strip(checkpoint: dict[str, Any], prefix: str) -> None:
    if len(models := models_in(checkpoint)) > 1:
        raise Refusal(f"--strip-prefix needs one model, and this checkpoint has {', '.join(map(str, models))}.")
    weights = weights_in(checkpoint)
    if not prefix.endswith(".") and any(name.startswith(f"{prefix}.") for name in weights):
        prefix += "."
    stripped = [name.removeprefix(prefix) for name in weights if name.startswith(prefix)]
    if not stripped:
        roots = sorted({name.partition(".")[0] for name in weights})
        raise Refusal(f"No weight's name starts with {prefix!r}. They start with {', '.join(roots)}.")
    if clashes := [name for name in stripped if name in weights and not name.startswith(prefix)]:
        raise Refusal(f"Without {prefix!r}, {prefix}{clashes[0]} would take the name of another weight.")
    _rename(weights, lambda name: name.removeprefix(prefix))
    # Modules' versions are kept under their names, which lack the last dot.
    _rename(getattr(weights, "_metadata", {}), lambda name: f"{name}.".removeprefix(prefix)[:-1])
    for optimizer in optimizers_in(checkpoint):
        if NAMES in optimizer:
            optimizer[NAMES] = [name.removeprefix(prefix) for name in optimizer[NAMES]]


def _rename(entries: dict[str, Any], new_name: Callable[[str], str]) -> None:
    renamed = {new_name(name): value for name, value in entries.items()}
    entries.clear()
    entries.update(renamed)
