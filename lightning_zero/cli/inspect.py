"""Show what a checkpoint holds, without reading its tensors."""

import argparse
import json
from collections import Counter
from datetime import UTC, datetime
from typing import Any

from torch import Tensor

from lightning_zero.checkpoint.foreign.deepspeed import DeepSpeedFolder
from lightning_zero.checkpoint.foreign.fsdp import FsdpFolder
from lightning_zero.checkpoint.reader import as_checkpoint, open_checkpoint
from lightning_zero.checkpoint.source import Source
from lightning_zero.cli.reading import add_source, distinct_tensors, optimizers_in, weights_in
from lightning_zero.engine.options import format_bytes

_FOREIGN: dict[type[Source], str] = {DeepSpeedFolder: "DeepSpeed", FsdpFolder: "FSDP, sharded"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--tensors", action="store_true", help="also list each weight's name, dtype and shape")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with every weight")


def run(arguments: argparse.Namespace) -> None:
    source = open_checkpoint(arguments.source)
    facts = _facts(source, as_checkpoint(source.load(not arguments.trust), arguments.source))
    if arguments.json:
        print(json.dumps(facts, indent=2, default=str))
        return
    for label, value in _lines(facts):
        if value is not None:
            print(f"{label:<13}{value}")
    if arguments.tensors:
        width = max(map(len, facts["tensors"]), default=0)
        for name, tensor in facts["tensors"].items():
            print(f"  {name:<{width}}  {tensor['dtype']:<9} {tensor['shape']}")


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _facts(source: Source, checkpoint: dict[str, Any]) -> dict[str, Any]:
    weights, manifest = weights_in(checkpoint), source.manifest
    elements: Counter[str] = Counter()
    for tensor in (tensors := distinct_tensors(weights)):
        elements[_dtype_name(tensor)] += tensor.numel()
    return {
        "format": f"lightning-zero, {manifest.layout}" if manifest else _FOREIGN.get(type(source), "torch.save"),
        "ranks": manifest and manifest.world_size,
        "saved_at": datetime.fromtimestamp(source.saved_at, UTC).isoformat(timespec="seconds"),
        "lightning": checkpoint.get("pytorch-lightning_version"),
        "epoch": checkpoint.get("epoch"),
        "step": checkpoint.get("global_step"),
        "elements": dict(elements.most_common()),
        "bytes": sum(tensor.nbytes for tensor in tensors),
        "optimizers": [_optimizer_facts(each) for each in optimizers_in(checkpoint)],
        "keys": [] if weights is checkpoint else list(checkpoint),
        "tensors": {
            str(name): {"dtype": _dtype_name(value), "shape": list(value.shape)}
            for name, value in weights.items()
            if isinstance(value, Tensor)
        },
    }


def _optimizer_facts(optimizer: dict[str, Any]) -> dict[str, Any]:
    entries = [entry for entry in optimizer.get("state", {}).values() if isinstance(entry, dict)]
    return {
        "groups": len(optimizer.get("param_groups", [])),
        "parameters": len(entries),
        "state": sorted({str(key) for entry in entries for key in entry}),
        "bytes": sum(tensor.nbytes for entry in entries for tensor in distinct_tensors(entry)),
    }


def _lines(facts: dict[str, Any]) -> list[tuple[str, Any]]:
    elements = ", ".join(f"{count:,} {dtype}" for dtype, count in facts["elements"].items())
    optimizers = [
        f"{', '.join(each['state']) or 'no state'} for {each['parameters']} parameters "
        f"in {each['groups']} group(s), {format_bytes(each['bytes'])}"
        for each in facts["optimizers"]
    ]
    return [
        ("Format", facts["format"]),
        ("Ranks", facts["ranks"]),
        ("Saved", facts["saved_at"]),
        ("Lightning", facts["lightning"]),
        ("Epoch", facts["epoch"]),
        ("Step", facts["step"]),
        ("Weights", f"{len(facts['tensors'])} tensors, {format_bytes(facts['bytes'])}: {elements}"),
        *((f"Optimizer {number}", text) for number, text in enumerate(optimizers)),
        ("Keys", ", ".join(map(str, facts["keys"])) or None),
    ]
