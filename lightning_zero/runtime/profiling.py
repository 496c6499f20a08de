"""Named ranges for torch's profiler, and running totals of the time spent in them."""

import time
from collections import defaultdict
from typing import Any

import torch

from lightning_zero.torch_internals import is_profiling

seconds: defaultdict[str, float] = defaultdict(float)


class profiled:
    """Shows as `zero::<name>` in a profile. Without a profiler it costs less than `record_function`."""

    __slots__ = ("_name", "_range", "_start")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._range = torch.profiler.record_function(f"zero::{self._name}").__enter__() if is_profiling() else None
        self._start = time.perf_counter()

    def __exit__(self, *error: Any) -> None:
        seconds[self._name] += time.perf_counter() - self._start
        if self._range is not None:
            self._range.__exit__(*error)
