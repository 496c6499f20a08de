"""Which work is ordered before which, on a machine with streams, a host and update threads.

Work runs at once, so values are always right. Each stream and thread keeps a vector clock, and two accesses to the
same bytes, one of them a write, are a *race* unless a chain of waits orders them. One run thus stands for every order
in which a real device could have done the queued work.
"""

import itertools
import sys
import threading
from contextlib import contextmanager
from typing import NamedTuple

_ticks = itertools.count(1)


class Timeline:
    """A stream, the host, or one task of a thread pool."""

    def __init__(self, name):
        self.name = name
        self.clock = {}  # for each timeline, the tick of its latest work that is ordered before this one's next
        self.freed = {}  # the last uses of the device memory that the allocator keeps for this stream

    def follow(self, clock):
        own = self.clock
        own.update({timeline: tick for timeline, tick in clock.items() if own.get(timeline, 0) < tick})


class Work(NamedTuple):
    kind: str  # "kernel", "upload", "download", "collective", "host", "update" or "synchronize"
    name: str
    timeline: Timeline
    tick: int
    clock: dict
    site: tuple
    host_bytes: int

    def precedes(self, other):
        return other.clock.get(self.timeline, 0) >= self.tick

    def overlaps(self, other):
        return not self.precedes(other) and not other.precedes(self)

    def __str__(self):
        return f"{self.name} on {self.timeline.name} ({' < '.join(f'{name}:{line}' for name, line in self.site)})"


class Block:
    """One allocation, with the accesses to it that later ones could still race with."""

    def __init__(self, on_host):
        self.on_host = on_host
        self.accesses = {}  # the latest work by (timeline, start, stop, writes)


class Span(NamedTuple):
    block: Block
    start: int
    stop: int

    @classmethod
    def of(cls, block, tensor):
        size, start = tensor.itemsize, tensor.storage_offset()
        reach = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
        return cls(block, start * size, (start + reach * bool(tensor.numel())) * size)


def _site():
    frame, site = sys._getframe(2), []
    while frame and len(site) < 4:
        if frame.f_globals.get("__name__", "").startswith("lightning_zero."):
            site.append((frame.f_code.co_qualname, frame.f_lineno))
        frame = frame.f_back
    return tuple(site)


class Machine:
    def __init__(self):
        self._current, self._lock = threading.local(), threading.RLock()
        # The main thread, autograd's and the stand-in hand over to each other, so they are one timeline.
        self._host = Timeline("the host")
        self.streams = []
        self._compute = self.new_stream()
        self.restart()

    def __reduce__(self):
        """A test's body is pickled on its way to a rank, where it means that process's machine."""
        return "machine"

    def restart(self):
        """Lets all work finish, and forgets it."""
        self.log, self.races, self._started = [], {}, next(_ticks)
        for timeline in (self._host, *self.streams):
            timeline.clock = {}

    def new_stream(self):
        self.streams.append(Timeline(f"stream {len(self.streams)}"))
        return self.streams[-1]

    @property
    def stream(self):
        return getattr(self._current, "stream", None) or self._compute

    @property
    def thread(self):
        return getattr(self._current, "thread", None) or self._host

    @contextmanager
    def using(self, role, timeline):
        """Makes `timeline` the current "stream" or "thread"."""
        earlier = getattr(self._current, role, None)
        setattr(self._current, role, timeline)
        try:
            yield
        finally:
            setattr(self._current, role, earlier)

    def record(self):
        with self._lock:
            self.stream.follow(self.thread.clock)
            return dict(self.stream.clock)

    def wait(self, event):
        with self._lock:
            self.stream.follow(event)

    def synchronize(self, event, name):
        with self._lock:
            self.thread.follow(event)
            self.run("synchronize", name)

    def queue(self, kind, name, reads=(), writes=()):
        """Notes work for the current stream."""
        with self._lock:
            self.stream.follow(self.thread.clock)
            self._note(self.stream, kind, name, reads, writes)

    def run(self, kind, name, reads=(), writes=()):
        """Notes work that the current thread does itself."""
        with self._lock:
            self._note(self.thread, kind, name, reads, writes)

    def _note(self, timeline, kind, name, reads, writes):
        tick = timeline.clock[timeline] = next(_ticks)
        host_bytes = sum(span.stop - span.start for span in (*reads, *writes) if span.block.on_host)
        work = Work(kind, name, timeline, tick, dict(timeline.clock), _site(), host_bytes)
        self.log.append(work)
        for spans, writing in ((reads, False), (writes, True)):
            for span in spans:
                self._access(span, writing, work)

    def _access(self, span, writing, work):
        block, start, stop = span
        if start == stop:
            return
        for key, earlier in list(block.accesses.items()):
            _, low, high, wrote = key
            if low < stop and start < high and (wrote or writing):
                if earlier.tick > self._started and not earlier.precedes(work):
                    verb = "used the memory before it was freed" if low < 0 else "writes" if wrote else "reads"
                    self.races.setdefault(
                        (work.site, earlier.site),
                        f"{work} {'writes' if writing else 'reads'} with no wait for {earlier}, which {verb}",
                    )
                if writing and start <= low and high <= stop:
                    del block.accesses[key]
        block.accesses[work.timeline, start, stop, writing] = work


machine = Machine()
