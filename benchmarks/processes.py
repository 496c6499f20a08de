"""Runs one job on fresh ranks, and watches their time and memory from outside."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from shapes import Shape

# Ranks are forked from a server that has imported these and done nothing else, which saves seconds on each run.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "lightning.pytorch"])
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the other check starts CUDA, which a fork cannot inherit

HOST_RESERVE = 2**30
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Channel:
    """A rank's line to the parent. It is made of files, so what was said outlives a crash."""

    folder: Path

    def report(self, **values: Any) -> None:
        with (self.folder / f"{os.environ['RANK']}.jsonl").open("a") as file:
            print(json.dumps(values), file=file)

    def read(self, rank: int) -> dict[str, Any]:
        path = self.folder / f"{rank}.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return {key: value for line in lines for key, value in json.loads(line).items()}

    @property
    def sampling(self) -> Path:
        """The parent samples memory only while this file exists: reading PSS walks the ranks' page tables."""
        return self.folder / "sampling"


@dataclass
class Outcome:
    reports: list[dict[str, Any]] = field(default_factory=list)
    peak_pss: int = 0
    error: str = ""


@dataclass(frozen=True)
class Launch:
    shape: Shape
    log: Path
    timeout: float
    environment: dict[str, str] = field(default_factory=dict)

    def run(self, job: Callable[[Channel], None]) -> Outcome:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        port = find_free_network_port()
        with tempfile.TemporaryDirectory() as folder:
            channel = Channel(Path(folder))
            ranks: list[BaseProcess] = [
                CONTEXT.Process(target=self._rank_main, args=(job, channel, rank, port))
                for rank in range(self.shape.ranks)
            ]
            for process in ranks:
                process.start()
            try:
                outcome = self._watch(ranks, channel)
            finally:
                for process in ranks:
                    _end(process)
                for leftover in Path("/dev/shm").glob(f"deepspeed_allreduce_buffer_*_127.0.0.1_{port}_*"):
                    leftover.unlink()  # DeepSpeed never removes its shared memory
            outcome.reports = [channel.read(rank) for rank in range(self.shape.ranks)]
        return outcome

    def _rank_main(self, job: Callable[[Channel], None], channel: Channel, rank: int, port: int) -> None:
        os.setsid()
        with self.log.open("a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        ranks = self.shape.ranks
        threads = len(os.sched_getaffinity(0)) // ranks if self.shape.on_gpu else 1
        environment = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            "LOCAL_SIZE": ranks,  # DeepSpeed's shared-memory collectives look for this name
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
            "OMP_NUM_THREADS": threads,
            "DS_ACCELERATOR": self.shape.accelerator,
            **self.environment,
        }
        os.environ.update({name: str(value) for name, value in environment.items()})
        torch.set_num_threads(threads)
        job(channel)

    def _watch(self, ranks: list[BaseProcess], channel: Channel) -> Outcome:
        outcome = Outcome()
        deadline = time.monotonic() + self.timeout
        while not outcome.error:
            codes = [process.exitcode for process in ranks]
            if all(code == 0 for code in codes):
                break
            if any(codes):
                causes = re.findall(r"^(?:\[rank\d+\]: )?([\w.]+(?:Error|Exception)\b.*)", self.log.read_text(), re.M)
                outcome.error = causes[0][:160] if causes else f"exit codes {codes}"
            elif time.monotonic() > deadline:
                outcome.error = f"timed out after {self.timeout:.0f} s"
            elif psutil.virtual_memory().available < HOST_RESERVE:
                outcome.error = "out of host memory"
            elif channel.sampling.exists():
                with suppress(psutil.Error):  # a rank may exit at any moment
                    outcome.peak_pss = max(outcome.peak_pss, sum(pss(process.pid) for process in ranks))
            else:
                wait([process.sentinel for process in ranks if process.exitcode is None], timeout=POLL_SECONDS)
        return outcome


def _end(process: BaseProcess) -> None:
    assert process.pid is not None
    if process.is_alive():
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    process.join()


def pss(pid: int | None = None) -> int:
    """Resident bytes, with a shared page divided between the processes that map it."""
    return psutil.Process(pid).memory_full_info().pss


def start_builds(builders: Iterable[str]) -> list[subprocess.Popen[bytes]]:
    """Compile DeepSpeed's extensions side by side. A failure shows again in the run that needs the extension."""
    code = "import sys; from deepspeed.ops.op_builder import cpu; getattr(cpu, sys.argv[1])().load()"
    return [subprocess.Popen([sys.executable, "-c", code, name], stdout=subprocess.DEVNULL) for name in set(builders)]
