"""Holds signals back until all ranks are between two batches, where a checkpoint has one completed step."""

import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

from lightning_zero.runtime.world import current_world


class HeldSignals:
    """A signal that reaches one rank is acted on by all. A second Ctrl-C is not held."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._received: set[int] = set()
        self.is_delivering = False

    def hold(self, numbers: Iterable[int]) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                if callable(signal.getsignal(number)) and number not in self._handlers:
                    self._handlers[number] = signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._received:
            self._handlers[number](number, frame)
        self._received.add(number)

    def deliver(self) -> None:
        """Collective. Runs the real handlers of the signals that any rank has received."""
        if not self._handlers:
            return
        numbers = set().union(*current_world().exchange(sorted(self._received), "the next batch"))
        self.is_delivering = True
        try:
            # The request to save and requeue comes before the signals that end the run.
            for number in sorted(numbers, key=lambda each: (each == signal.SIGINT, each == signal.SIGTERM)):
                if number in self._handlers:
                    self._handlers[number](number, None)
        finally:
            self._received -= numbers
            self.is_delivering = False

    def release(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)
        self._handlers.clear()
        self._received.clear()
