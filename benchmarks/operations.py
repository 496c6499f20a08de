"""Everything around the training step, timed beside DDP, FSDP2 and DeepSpeed on a Hugging Face Llama.

Start-up runs from making the Trainer until the first update has been used, which is the end of the second forward.
A save is timed until it returns, so for zero-async it is the stall. The peers do not fsync what they save.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from processes import Channel, Launch, start_builds
from report import chosen_shapes, describe_machine, heading, make_parser, markdown_table
from shapes import Shape
from step_timer import measure_steps
from workload import ENGINES, Workload, make_trainer

DEFAULT_ENGINES = ["ddp", "zero", "zero-offload", "zero-sharded", "zero-async", "fsdp2", "deepspeed-3"]
MODULES = {"zero": "lightning_zero", "fsdp2": "torch.distributed.fsdp", "deepspeed": "deepspeed", "reflow": "deepspeed"}
VALIDATION_BATCHES = 4
NEW_TOKENS = 16
MICRO_BATCHES = 4
OPERATIONS = {
    "import": "import, after Lightning's",
    "cold_start": "start to first step, cold kernel cache",
    "start": "start to first step, warm kernel cache",
    "set_up": "from_pretrained, sharding and optimizer",
    "resume": "the same, and resuming",
    "validation": f"validation, {VALIDATION_BATCHES} batches",
    "generate": f"generate, {NEW_TOKENS} tokens",
    "accumulation": f"a step of {MICRO_BATCHES} micro-batches",
    "full_state_dict": "full_state_dict",
    "save": "save",
    "raw_write": "write and fsync of as many bytes",
    "open": "consolidate and open in one process",
}


class Stopwatch(pl.Callback):
    """Times start-up under the given names."""

    def __init__(self, channel: Channel, set_up: str = "", first_step: str = "") -> None:
        self.channel = channel
        self.set_up = set_up
        self.first_step = first_step
        self.started = {first_step: time.perf_counter()}

    def start(self, trainer: pl.Trainer, name: str) -> None:
        _settle(trainer)
        self.started[name] = time.perf_counter()

    def stop(self, trainer: pl.Trainer, name: str) -> None:
        _settle(trainer)
        if name:
            self.channel.report(**{name: time.perf_counter() - self.started[name]})

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.start(trainer, self.set_up)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.stop(trainer, self.set_up)

    def on_before_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: torch.Tensor) -> None:
        if trainer.global_step == 1:
            self.stop(trainer, self.first_step)


class OperationsStopwatch(Stopwatch):
    """Also times what follows training."""

    def __init__(self, channel: Channel, checkpoint: Path) -> None:
        super().__init__(channel, "set_up", "start")
        self.checkpoint = checkpoint

    @contextmanager
    def timing(self, trainer: pl.Trainer, name: str) -> Iterator[None]:
        self.start(trainer, name)
        yield
        self.stop(trainer, name)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.start(trainer, "validation")

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.stop(trainer, "validation")

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert isinstance(pl_module, Workload)
        network: Any = pl_module.network
        prompt = pl_module.shape.batch(0)["input_ids"][:, :8].to(trainer.strategy.root_device)
        with self.timing(trainer, "full_state_dict"):
            pl_module.engine.full_state_dict(pl_module)
        with self.timing(trainer, "generate"), trainer.precision_plugin.forward_context():
            network.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
        with self.timing(trainer, "save"):  # last, so that a background write slows nothing else
            trainer.save_checkpoint(self.checkpoint)


def _settle(trainer: pl.Trainer) -> None:
    if trainer.strategy.root_device.type == "cuda":
        torch.cuda.synchronize()
    trainer.strategy.barrier()


def fit(shape: Shape, name: str, phase: str, checkpoint: Path, channel: Channel) -> None:
    module = Workload(shape, ENGINES[name])
    module.engine.strategy(shape)  # imports the engine and the model's code before any clock starts
    shape.count_parameters()
    if phase == "cold":
        make_trainer(shape, module.engine, Stopwatch(channel, first_step="cold_start")).fit(module, module.batches(2))
    elif phase == "warm":
        trainer = make_trainer(shape, module.engine, OperationsStopwatch(channel, checkpoint))
        trainer.fit(module, module.batches(2), module.batches(VALIDATION_BATCHES))
    else:
        trainer = make_trainer(shape, module.engine, Stopwatch(channel, set_up="resume"), epochs=2)
        trainer.fit(module, module.batches(2), ckpt_path=checkpoint)


def open_checkpoint(shape: Shape, name: str, checkpoint: Path, channel: Channel) -> None:
    ENGINES[name].strategy(shape)  # imports the engine before the clock starts
    start = time.perf_counter()
    ENGINES[name].open_checkpoint(checkpoint)
    channel.report(open=time.perf_counter() - start)


def time_import(module: str, channel: Channel) -> None:
    code = f"import time, lightning; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    channel.report(**{"import": float(output.split()[-1])})


def time_raw_write(checkpoint: Path) -> float:
    size = sum(path.stat().st_size for path in [checkpoint, *checkpoint.rglob("*")] if path.is_file())
    chunk = memoryview(os.urandom(2**24))
    os.sync()  # or this would wait for a peer's unflushed checkpoint
    start = time.perf_counter()
    with checkpoint.with_name("raw").open("wb") as file:
        for offset in range(0, size, len(chunk)):
            file.write(chunk[: size - offset])
        file.flush()
        os.fsync(file.fileno())
    return time.perf_counter() - start


@dataclass
class Timings:
    seconds: dict[str, float] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


def measure(shape: Shape, name: str, out: Path, timeout: float) -> Timings:
    timings = Timings()
    with tempfile.TemporaryDirectory(dir=out) as folder:
        checkpoint = Path(folder, "model.ckpt").absolute()
        caches = {"NUMBA_CACHE_DIR": f"{checkpoint.parent}/numba", "TRITON_CACHE_DIR": f"{checkpoint.parent}/triton"}

        def launch(phase: str, **changes: Any) -> Launch:
            return Launch(replace(shape, **changes), out / "logs" / f"{shape.name}-{name}-{phase}.log", timeout, caches)

        def run(phase: str, job: partial[None], **changes: Any) -> None:
            outcome = launch(phase, **changes).run(job)
            timings.seconds.update(outcome.reports[0])
            if outcome.error:
                timings.errors.append(f"{phase}: {outcome.error}")

        if module := MODULES.get(name.split("-")[0]):
            run("import", partial(time_import, module), ranks=1)
        for phase in ("cold", "warm"):
            run(phase, partial(fit, shape, name, phase, checkpoint))
        if checkpoint.exists():
            timings.seconds["raw_write"] = time_raw_write(checkpoint)
            run("resume", partial(fit, shape, name, "resume", checkpoint))
            run("open", partial(open_checkpoint, shape, name, checkpoint), ranks=1)
        accumulation = measure_steps(launch("accumulation", accumulate=MICRO_BATCHES), name)
        if accumulation.error:
            timings.errors.append(f"accumulation: {accumulation.error}")
        else:
            timings.seconds["accumulation"] = accumulation.step_ms / 1000
    return timings


def table(shape: Shape, results: dict[str, Timings]) -> str:
    rows = [
        [label, *(f"{each.seconds[key]:.3f}" if key in each.seconds else "" for each in results.values())]
        for key, label in OPERATIONS.items()
    ]
    errors = "".join(f"\n\n{name} failed in {error}" for name, each in results.items() for error in each.errors)
    return f"{heading(shape, shape.count_parameters())}\n\n{markdown_table(['Seconds', *results], rows)}{errors}"


def main() -> None:
    args = make_parser(__doc__, ["small", "large"], ["small", "large"]).parse_args()
    names = args.engines or DEFAULT_ENGINES
    shapes = chosen_shapes(args)
    for build in start_builds(op for shape in shapes for name in names for op in ENGINES[name].extensions(shape)):
        build.wait()
    args.out.mkdir(parents=True, exist_ok=True)
    machine = describe_machine()
    results: dict[Shape, dict[str, Timings]] = {}
    for shape in shapes:
        with tempfile.TemporaryDirectory(dir=args.out) as folder:
            network: Any = shape.build(torch.device("cpu"))
            network.save_pretrained(folder)
            del network
            for name in names:
                timings = measure(replace(shape, pretrained=folder), name, args.out, args.timeout)
                results.setdefault(shape, {})[name] = timings
                print(f"{shape.name} {name}: {'; '.join(timings.errors) or 'done'}", flush=True)
                text = "\n\n".join([machine, *(table(*item) for item in results.items())])
                (args.out / "operations.md").write_text(text + "\n")
                record = {"machine": machine, "shapes": {key.name: value for key, value in results.items()}}
                (args.out / "operations.json").write_text(json.dumps(record, indent=1, default=vars))
    print("\n" + text)
    raise SystemExit(any(timings.errors for engines in results.values() for timings in engines.values()))


if __name__ == "__main__":
    main()
