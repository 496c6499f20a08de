"""Keeps signal handlers out of work that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Ctrl-C, termination, and the signals that SLURM is told to send before it requeues.
_DEFERRED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delays Python's signal handlers to the end of the block. Signals without one act as they always do."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    handlers = {number: handler for number in _DEFERRED if callable(handler := signal.getsignal(number))}
    for number in handlers:
        signal.signal(number, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for arrived in received:
            signal.raise_signal(arrived)
