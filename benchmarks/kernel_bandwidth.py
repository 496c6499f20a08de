"""Measures the kernels, the link and the host update against a plain copy: `python benchmarks/kernel_bandwidth.py`.

GB/s counts each byte that must be read or written once. Without a GPU, only the host is measured.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from lightning_zero.optim import host_kernels
from lightning_zero_kernels import reference
from lightning_zero_kernels.adam import adam
from lightning_zero_kernels.gather import gather
from lightning_zero_kernels.layout import Layout
from lightning_zero_kernels.measure import measure
from lightning_zero_kernels.partition import partition
from lightning_zero_kernels.sgd import sgd
from lightning_zero_kernels.steps import AdamStep, SgdStep

BF16, FP32 = torch.bfloat16, torch.float32
ADAM = AdamStep(1e-4, 0.9, 0.999, 1e-8, 0.01, True, False, 10)
SGD = SgdStep(1e-4, 0.9, 0.0, 0.01, False, False, False)
UNITS = {
    "1.3B layer": [2048 * 2048] * 4 + [2048 * 5504] * 3 + [2048] * 2,
    "7B layer": [4096 * 4096] * 4 + [4096 * 11008] * 3 + [4096] * 2,
    "embedding": [50257 * 2048],
    "800 small": [64, 4096, 192, 12288] * 200,
}
REPEATS = 5
PIECE = 1 << 20  # elements in one call on the host

Case = tuple[str, int, partial[None]]  # a name, the bytes moved, and a call of a Triton launcher


def time_on_gpu(call: Callable[[], object], ballast: Tensor) -> tuple[float, float]:
    """Seconds that a call takes on the GPU and in Python. Work queued ahead keeps the second out of the first."""
    call()
    samples = []
    for _ in range(3):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        for _ in range(20):
            ballast.neg_()
        start.record()
        began = time.perf_counter()
        for _ in range(REPEATS):
            call()
        python = time.perf_counter() - began
        stop.record()
        stop.synchronize()
        samples.append((start.elapsed_time(stop) / 1e3 / REPEATS, python / REPEATS))
    return sorted(samples)[1]


def packing_cases(unit: str, ranks: int, device: str) -> Iterator[Case]:
    layout, name = Layout(UNITS[unit], ranks), f"{unit}, {ranks} ranks:"
    numel = ranks * layout.size
    tensors = [torch.randn(n, dtype=BF16, device=device) for n in layout.numels]
    narrow, out = (torch.zeros(numel, dtype=BF16, device=device) for _ in range(2))
    wide, stats = narrow.float(), torch.empty(len(tensors), 2, dtype=torch.float64, device=device)
    pack = partial(partition, tensors, layout, scale=1 / ranks)
    yield f"{name} partition bf16 to fp32", 6 * numel, partial(pack, wide)
    yield f"{name} partition bf16, stats", 4 * numel, partial(pack, narrow, stats=stats)
    yield f"{name} partition add to fp32, stats", 10 * numel, partial(pack, wide, previous=wide, stats=stats)
    yield f"{name} gather bf16", 4 * numel, partial(gather, narrow, layout, out)
    if ranks == 1:
        yield f"{name} measure fp32", 4 * numel, partial(measure, wide, layout, stats)


def update_cases(device: str) -> Iterator[Case]:
    numel, factor = sum(UNITS["1.3B layer"]), torch.tensor(0.5, device=device)
    wide = [torch.rand(numel, device=device) for _ in range(4)]
    narrow = [tensor.to(BF16) for tensor in wide]
    mixed, options = (wide[0], narrow[1], *wide[2:]), {"grad_factor": factor, "copy": narrow[0]}
    yield "adam fp32", 28 * numel, partial(adam, *wide, ADAM, grad_factor=factor)
    yield "adam fp32, bf16 gradient and copy", 28 * numel, partial(adam, *mixed, ADAM, **options)
    yield "adam bf16", 14 * numel, partial(adam, *narrow, ADAM, grad_factor=factor)
    yield "sgd fp32, bf16 gradient and copy", 20 * numel, partial(sgd, *mixed[:3], SGD, **options)


def report_gpu() -> None:
    ballast = torch.zeros(1 << 28, device="cuda")
    copy_rate = 2 * ballast.nbytes / time_on_gpu(partial(torch.empty_like(ballast).copy_, ballast), ballast)[0]
    print(f"{torch.cuda.get_device_name()}: copy {copy_rate / 1e9:.0f} GB/s")
    print("'vs torch' compares with reference.py, taking for each the longer of its GPU and Python times.")
    print(f"{'':52}{'GB/s':>7}{'of copy':>9}{'GPU us':>9}{'Python us':>11}{'vs torch':>10}")
    groups = [packing_cases(unit, ranks, "cuda") for unit in UNITS for ranks in (1, 8)]
    for group in *groups, update_cases("cuda"):
        for name, moved, call in group:
            gpu, python = time_on_gpu(call, ballast)
            with_torch = partial(getattr(reference, call.func.__name__), *call.args, **call.keywords)
            speedup = max(time_on_gpu(with_torch, ballast)) / max(gpu, python)
            rates = f"{moved / gpu / 1e9:7.0f}{moved / gpu / copy_rate:9.0%}"
            print(f"{name:52}{rates}{gpu * 1e6:9.0f}{python * 1e6:11.0f}{speedup:9.1f}x", flush=True)


def best_seconds(call: Callable[[], object]) -> float:
    """The shortest of several runs. The first, which may compile or fault pages in, never wins."""
    samples = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        call()
        samples.append(time.perf_counter() - began)
    return min(samples)


def report_link() -> None:
    hosts = [torch.zeros(1 << 28, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
    up = torch.cuda.Stream(), hosts[0].cuda(), hosts[0]
    down = torch.cuda.Stream(), hosts[1], hosts[1].cuda()

    def transfer(*copies: tuple[torch.cuda.Stream, Tensor, Tensor]) -> None:
        for stream, target, source in copies:
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    for name, copies in {"to the GPU": [up], "to the host": [down], "each way at once": [up, down]}.items():
        print(f"pinned copy {name}: {hosts[0].nbytes / best_seconds(partial(transfer, *copies)) / 1e9:.1f} GB/s")


def report_host(pieces: int) -> None:
    torch.set_num_threads(1)
    cores = len(os.sched_getaffinity(0))

    def allocate(_: int) -> list[Tensor]:
        return [torch.full((PIECE,), 0.5, dtype=dtype) for dtype in (FP32, FP32, FP32, FP32, BF16, BF16)]

    # Each pass has its bytes per element, and takes a piece's weight, moments, fp32 and bf16 gradients and copy.
    passes: dict[str, tuple[int, Callable[[list[Tensor]], object]]] = {
        "copy": (16, lambda p: (p[0].copy_(p[1]), p[2].copy_(p[3]))),
        "adam, bf16 gradient": (28, lambda p: host_kernels.adam(p[0], p[4], p[1], p[2], ADAM, copy=p[5])),
        "adam, fp32 gradient": (30, lambda p: host_kernels.adam(p[0], p[3], p[1], p[2], ADAM, copy=p[5])),
    }
    with ThreadPoolExecutor(cores) as pool:
        state = list(pool.map(allocate, range(pieces)))
    print(f"{'host GB/s, threads':20}" + "".join(f"{name:>22}" for name in passes))
    for threads in sorted({cores, *(2**power for power in range(cores.bit_length()))}):
        with ThreadPoolExecutor(threads) as pool:
            rates = [
                size * pieces * PIECE / best_seconds(lambda work=work: list(pool.map(work, state))) / 1e9  # type: ignore[misc]
                for size, work in passes.values()
            ]
        print(f"{threads:18}  " + "".join(f"{rate:22.1f}" for rate in rates), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host-pieces", type=int, default=128, help="pieces of host state, 20 MiB each")
    arguments = parser.parse_args()
    if torch.cuda.is_available():
        report_gpu()
        report_link()
    report_host(arguments.host_pieces)
