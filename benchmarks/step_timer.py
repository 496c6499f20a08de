"""Times whole training steps on each rank, then measures memory over a few more."""

import gc
import time
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import lightning.pytorch as pl
import torch
from processes import POLL_SECONDS, Channel, Launch, pss
from shapes import Shape
from workload import ENGINES, Workload, make_trainer

MEMORY_STEPS = 2


@dataclass
class Measurement:
    engine: str
    error: str = ""
    intervals_ms: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # rank 0's
    host_bytes: int = 0  # all ranks together, above what they held before the model was built
    gpu_bytes: int = 0  # the largest rank's
    gpu_reserved_bytes: int = 0
    gpu_name: str = ""
    wall_seconds: float = 0

    @property
    def step_ms(self) -> float:
        return median(self.intervals_ms)


class StepTimer(pl.Callback):
    """Marks the start of each step and never waits, so work that overlaps the next step is counted where it lands."""

    def __init__(self, shape: Shape, channel: Channel) -> None:
        self.shape = shape
        self.channel = channel
        self.marks: list[Any] = []

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        gc.collect()  # copies the pages that a forked rank would otherwise copy later, and be charged for
        trainer.strategy.barrier()
        self.channel.report(idle_pss=pss())
        trainer.strategy.barrier()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        step, micro_batch = divmod(batch_idx, self.shape.accumulate)
        timed = step - self.shape.warmup
        if micro_batch or not 0 <= timed <= self.shape.steps:
            return
        if self.shape.on_gpu:
            if timed == 0:
                torch.cuda.reset_peak_memory_stats()
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())
        if timed == self.shape.steps and trainer.is_global_zero:
            self.channel.sampling.touch()
            time.sleep(POLL_SECONDS)  # until the parent has noticed

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        assert isinstance(pl_module, Workload)
        if self.shape.on_gpu:
            torch.cuda.synchronize()
            intervals = [start.elapsed_time(end) for start, end in pairwise(self.marks)]
            self.channel.report(
                gpu_bytes=torch.cuda.max_memory_allocated(),
                gpu_reserved_bytes=torch.cuda.max_memory_reserved(),
                gpu_name=torch.cuda.get_device_name(),
            )
        else:
            intervals = [1000 * (end - start) for start, end in pairwise(self.marks)]
        self.channel.report(intervals_ms=intervals, losses=[loss.item() for loss in pl_module.losses], final_pss=pss())
        trainer.strategy.barrier()
        self.channel.sampling.unlink(missing_ok=True)


def train(shape: Shape, engine: str, channel: Channel) -> None:
    module = Workload(shape, ENGINES[engine])
    trainer = make_trainer(shape, module.engine, StepTimer(shape, channel))
    trainer.fit(module, module.batches((shape.warmup + shape.steps + MEMORY_STEPS) * shape.accumulate))


def measure_steps(launch: Launch, engine: str) -> Measurement:
    start = time.perf_counter()
    outcome = launch.run(partial(train, launch.shape, engine))
    result = Measurement(engine, outcome.error, wall_seconds=time.perf_counter() - start)
    reports = outcome.reports
    if all("losses" in report for report in reports):
        result.intervals_ms, result.losses = reports[0]["intervals_ms"], reports[0]["losses"]
        peak = max(outcome.peak_pss, sum(report["final_pss"] for report in reports))
        result.host_bytes = peak - sum(report["idle_pss"] for report in reports)
        result.gpu_bytes = max(report.get("gpu_bytes", 0) for report in reports)
        result.gpu_reserved_bytes = max(report.get("gpu_reserved_bytes", 0) for report in reports)
        result.gpu_name = reports[0].get("gpu_name", "")
    return result
