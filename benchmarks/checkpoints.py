"""Saving, resuming and opening a checkpoint, timed beside DDP, FSDP2 and DeepSpeed on a Hugging Face Llama.

Each figure is the median of three, apart from resuming. The peers do not fsync what they save.
"""

import os
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import lightning.pytorch as pl
import torch
from processes import Channel
from shapes import Shape
from stopwatch import Stopwatch, Timings, compare, prepared
from workload import make_trainer

from lightning_zero.runtime import profiling

ENGINES = ["ddp", "zero", "zero-sharded", "zero-async", "fsdp2", "deepspeed-3"]
REPEATS = 3
WARMUP = 2
# A round is a plain step, a step after a save, and one in which a background write ends.
ROUND = 3
LABELS = {
    "save": "save, until the call returns",
    "raw_write": "write and fsync of as many bytes",
    "stall": "that, and the next update's wait for a background copy",
    "cost": "save and the next step, less a plain step",
    "copy": "copy of as many bytes as a rank saves",
    "open": "consolidate and read the weights in one process",
    "save_and_open": "save, then that",
    "resume": "from_pretrained, sharding and resuming",
}


def checkpoint(folder: Path, number: int) -> Path:
    return folder / f"{number}.ckpt"


class Saving(Stopwatch):
    def __init__(self, channel: Channel, folder: Path) -> None:
        super().__init__(channel)
        self.folder = folder

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, index: int) -> None:
        number, position = divmod(index - WARMUP, ROUND)
        if number >= 0 and position == 0:
            os.sync()  # or the last round's write would slow this one
            self.start(trainer, "step")
        elif number >= 0 and position == 1:
            self.stop(trainer, "step")
            self.start(trainer, "saving_step")
            with self.timing(trainer, "save"):
                trainer.save_checkpoint(checkpoint(self.folder, number))
        elif number >= 0:
            self.stop(trainer, "saving_step")
            self.channel.report(wait=profiling.totals()["wait for checkpoint copy"] / (number + 1))


def save(shape: Shape, engine: str, folder: Path, channel: Channel) -> None:
    module = prepared(shape, engine)
    make_trainer(shape, module.engine, Saving(channel, folder)).fit(module, module.batches(WARMUP + REPEATS * ROUND))


def resume(shape: Shape, engine: str, path: Path, channel: Channel) -> None:
    module = prepared(shape, engine)
    trainer = make_trainer(shape, module.engine, Stopwatch(channel, set_up="resume"))
    trainer.fit(module, module.batches(WARMUP + 2), ckpt_path=path)


def open_weights(shape: Shape, engine: str, path: Path, channel: Channel) -> None:
    module = prepared(shape, engine)
    start = time.perf_counter()
    for weight in module.engine.open_checkpoint(path).values():
        weight.sum()  # a mapped file is read only when it is used
    channel.report(open=time.perf_counter() - start)


def time_copy(size: int, channel: Channel) -> None:
    state, start = torch.ones(size, dtype=torch.uint8), time.perf_counter()
    copy = state.clone()
    channel.report(copy=time.perf_counter() - start)
    del copy


def time_raw_write(size: int, path: Path) -> float:
    """Writes once untimed, so that the kernel has free pages at hand, which is its best case."""
    chunk = memoryview(os.urandom(2**22))
    samples = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        with path.open("wb") as file:
            for offset in range(0, size, len(chunk)):
                file.write(chunk[: size - offset])
            file.flush()
            os.fsync(file.fileno())
        samples.append(time.perf_counter() - start)
        path.unlink()
    return median(samples[1:])


def measure(timings: Timings) -> None:
    shape, engine, seconds = timings.shape, timings.engine, timings.seconds
    timings.run("save", partial(save, shape, engine, timings.folder))
    if timings.errors:
        return
    paths = [checkpoint(timings.folder, number) for number in range(REPEATS)]
    size = sum(each.stat().st_size for each in [paths[0], *paths[0].rglob("*")] if each.is_file())
    seconds["stall"] = seconds["save"] + seconds["wait"]
    seconds["cost"] = seconds["saving_step"] - seconds["step"]
    os.sync()
    seconds["raw_write"] = time_raw_write(size, timings.folder / "raw")
    jobs = {
        "copy": ([partial(time_copy, size // shape.ranks)] * REPEATS, shape.ranks),
        "open": ([partial(open_weights, shape, engine, path) for path in paths], 1),
        "resume": ([partial(resume, shape, engine, paths[0])], shape.ranks),
    }
    for name, (repeats, ranks) in jobs.items():
        seconds[name] = median(timings.run(name, job, ranks=ranks).get(name, float("nan")) for job in repeats)
    if engine != "zero-async":
        seconds["save_and_open"] = seconds["save"] + seconds["open"]


if __name__ == "__main__":
    compare("checkpoints", __doc__, ENGINES, LABELS, measure)
