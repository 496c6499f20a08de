"""Named ranges for torch's profiler, and running totals of the time spent in them."""

import time
from collections import defaultdict, deque
from typing import Any

import torch

from lightning_zero.runtime.device import Device, Event
from lightning_zero.torch_internals import is_profiling

# On a GPU, the host only queues these. Their time passes on the stream that is current.
_ON_STREAM = "wait for gather", "wait for reduce", "copy"
_seconds: defaultdict[str, float] = defaultdict(float)
_timed_device: Device | None = None
_stamped: deque[tuple[str, Event, Event]] = deque()


class profiled:
    """Shows as `zero::<name>` in a profile. Without a profiler it costs less than `record_function`."""

    __slots__ = ("_event", "_name", "_range", "_start")

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._range = torch.profiler.record_function(f"zero::{self._name}").__enter__() if is_profiling() else None
        self._event = _timed_device.stamp() if _timed_device and self._name in _ON_STREAM else None
        self._start = time.perf_counter()

    def __exit__(self, *error: Any) -> None:
        if self._event is not None and _timed_device:
            _stamped.append((self._name, self._event, _timed_device.stamp()))
        else:
            _seconds[self._name] += time.perf_counter() - self._start
        if self._range is not None:
            self._range.__exit__(*error)


def time_streams_of(device: Device | None) -> None:
    global _timed_device
    _timed_device = device
    _stamped.clear()


def totals() -> defaultdict[str, float]:
    """Seconds in each range so far. It waits for the device, if its streams are being timed."""
    while _stamped:
        name, start, end = _stamped.popleft()
        end.synchronize()
        _seconds[name] += start.elapsed_time(end) / 1000
    return _seconds.copy()
