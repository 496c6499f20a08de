"""Times operations on fresh ranks of each engine, with a Hugging Face Llama that they load from disk."""

import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any

import lightning.pytorch as pl
import torch
from processes import Channel, Launch, start_builds
from report import chosen_shapes, describe_machine, heading, make_parser, markdown_table
from shapes import Shape
from workload import ENGINES, Workload


class Stopwatch(pl.Callback):
    """Times start-up under the given names. What is timed several times is reported as its median."""

    def __init__(self, channel: Channel, set_up: str = "", first_step: str = "") -> None:
        self.channel, self.set_up, self.first_step = channel, set_up, first_step
        self.started = {first_step: time.perf_counter()}
        self.samples: dict[str, list[float]] = defaultdict(list)

    def start(self, trainer: pl.Trainer, name: str) -> None:
        _settle(trainer)
        self.started[name] = time.perf_counter()

    def stop(self, trainer: pl.Trainer, name: str) -> None:
        _settle(trainer)
        if name:
            self.samples[name].append(time.perf_counter() - self.started[name])
            self.channel.report(**{name: median(self.samples[name])})

    @contextmanager
    def timing(self, trainer: pl.Trainer, name: str) -> Iterator[None]:
        self.start(trainer, name)
        yield
        self.stop(trainer, name)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.start(trainer, self.set_up)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.stop(trainer, self.set_up)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: torch.Tensor) -> None:
        if trainer.global_step == 1:
            self.stop(trainer, self.first_step)


def _settle(trainer: pl.Trainer) -> None:
    if trainer.strategy.root_device.type == "cuda":
        torch.cuda.synchronize()
    trainer.strategy.barrier()


def prepared(shape: Shape, engine: str) -> Workload:
    """Imports the engine and the model's code before any clock starts."""
    ENGINES[engine].strategy(shape)
    shape.count_parameters()
    return Workload(shape, ENGINES[engine])


@dataclass
class Timings:
    """One engine on one shape. `folder` is scratch space."""

    shape: Shape
    engine: str
    folder: Path
    logs: Path
    timeout: float
    environment: dict[str, str] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def launch(self, phase: str, **changes: Any) -> Launch:
        log = self.logs / f"{self.shape.name}-{self.engine}-{phase}.log"
        return Launch(replace(self.shape, **changes), log, self.timeout, self.environment)

    def run(self, phase: str, job: Callable[[Channel], None], **changes: Any) -> dict[str, float]:
        outcome = self.launch(phase, **changes).run(job)
        self.seconds.update(outcome.reports[0])
        if outcome.error:
            self.errors.append(f"{phase}: {outcome.error}")
        return outcome.reports[0]


def _table(shape: Shape, results: list[Timings], labels: Mapping[str, str]) -> str:
    rows = [
        [label, *(f"{each.seconds[key]:.3f}" if key in each.seconds else "" for each in results)]
        for key, label in labels.items()
    ]
    table = markdown_table(["Seconds", *(each.engine for each in results)], rows)
    errors = "".join(f"\n\n{each.engine} failed in {error}" for each in results for error in each.errors)
    return f"{heading(shape, shape.count_parameters())}\n\n{table}{errors}"


def compare(
    name: str,
    description: str | None,
    engines: list[str],
    labels: Mapping[str, str],
    measure: Callable[[Timings], None],
) -> None:
    """The command line of a benchmark whose rows are `labels`."""
    args = make_parser(description, ["small", "large"], ["small", "large"]).parse_args()
    engines, shapes = args.engines or engines, chosen_shapes(args)
    for build in start_builds(op for shape in shapes for each in engines for op in ENGINES[each].extensions(shape)):
        build.wait()
    args.out.mkdir(parents=True, exist_ok=True)
    machine = describe_machine()
    results: dict[Shape, list[Timings]] = defaultdict(list)
    for shape in shapes:
        with tempfile.TemporaryDirectory(dir=args.out) as pretrained:
            shape.build(torch.device("cpu")).save_pretrained(pretrained)  # type: ignore[operator]
            for engine in engines:
                with tempfile.TemporaryDirectory(dir=args.out) as folder:
                    loading = replace(shape, pretrained=pretrained)
                    timings = Timings(loading, engine, Path(folder).absolute(), args.out / "logs", args.timeout)
                    measure(timings)
                results[shape].append(timings)
                print(f"{shape.name} {engine}: {'; '.join(timings.errors) or 'done'}", flush=True)
    text = "\n\n".join([machine, *(_table(shape, each, labels) for shape, each in results.items())])
    (args.out / f"{name}.md").write_text(text + "\n")
    seconds = {shape.name: {each.engine: each.seconds for each in row} for shape, row in results.items()}
    (args.out / f"{name}.json").write_text(json.dumps({"machine": machine, "shapes": seconds}, indent=1))
    print("\n" + text)
    raise SystemExit(any(each.errors for row in results.values() for each in row))
