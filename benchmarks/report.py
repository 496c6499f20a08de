"""Options and output that the benchmarks share."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

import cpuinfo
import psutil
import torch
from shapes import SHAPES, Shape
from workload import ENGINES

OVERRIDES = ("accelerator", "ranks", "precision", "warmup", "steps", "clip", "gpu_cap", "spare")


def make_parser(description: str | None, shapes: list[str], choices: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=choices, default=shapes)
    add("--engines", nargs="+", choices=ENGINES, metavar="ENGINE", help=", ".join(ENGINES))
    add("--out", type=Path, default=Path("benchmarks/results"), help="folder for the table, JSON and logs")
    add("--timeout", type=float, default=240, help="seconds that one run may take")
    add("--scale-layers", type=int, default=1, help="multiply the number of layers")
    add("--scale-parameters", type=float, default=1, help="widen the model to about this many times the parameters")
    add("--accelerator", choices=["cpu", "cuda"])
    add("--ranks", type=int)
    add("--precision", choices=["32-true", "bf16-mixed"])
    add("--warmup", type=int, help="steps before the timed ones")
    add("--steps", type=int, help="timed steps")
    add("--clip", type=float, help="largest gradient norm; 0 turns clipping off")
    add("--gpu-cap", type=float, help="GB of GPU memory that a rank may allocate; 0 is all of it")
    add("--spare", type=float, help="GPU bytes a parameter for zero-cache and deepspeed-3-partial (8)")
    return parser


def chosen_shapes(args: argparse.Namespace) -> list[Shape]:
    overrides = {name: getattr(args, name) for name in OVERRIDES if getattr(args, name) is not None}
    shapes = []
    for name in args.shapes:
        shape = replace(SHAPES[name], **overrides)
        if shape.on_gpu and torch.cuda.device_count() < shape.ranks:
            raise SystemExit(f"{name} needs {shape.ranks} GPU(s), and found {torch.cuda.device_count()}.")
        if (args.scale_layers, args.scale_parameters) != (1, 1):
            head = 128 if shape.family == "llama" else 64
            width = max(round(shape.width * args.scale_parameters**0.5 / head), 1) * head
            layers = shape.layers * args.scale_layers
            shape = replace(shape, name=f"{name}-{width}x{layers}", width=width, layers=layers)
        shapes.append(shape)
    return shapes


def describe_machine() -> str:
    parts = [
        f"{len(os.sched_getaffinity(0))} cores of {cpuinfo.get_cpu_info().get('brand_raw', 'an unknown CPU')}",
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
    ]
    for package in ("torch", "lightning", "deepspeed"):
        parts += {f"{package} {found.version}" for found in distributions(name=package)}
    return ", ".join(parts)


def heading(shape: Shape, parameters: int) -> str:
    ranks = f"{shape.ranks} {'GPU' if shape.on_gpu else 'CPU'} rank{'s' * (shape.ranks > 1)}"
    notes = [f"{parameters / 1e6:,.1f}M parameters", ranks, shape.precision]
    notes += ["activation checkpointing"] * shape.recompute + [f"GPU capped at {shape.gpu_cap:g} GB"] * bool(
        shape.gpu_cap
    )
    return f"### {shape.name}: {', '.join(notes)}"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "/") for cell in line) + " |" for line in lines)
