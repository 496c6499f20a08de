"""The ranks of this process group, as the rest of the package sees them."""

import atexit
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist

from lightning_zero.runtime import host, signals
from lightning_zero.runtime.agreement import START, Agreement, Demand
from lightning_zero.runtime.collectives import Collectives, HostCollectives, StagedCollectives
from lightning_zero.runtime.device import HOST, Device, Event, Stream, allocate, device_for
from lightning_zero.runtime.local_files import Pipes
from lightning_zero.runtime.messages import Link, Request
from lightning_zero.runtime.shared_memory import SharedCollectives

_NOTE_BYTES = 700  # a value up to this size rides in the message of a meeting
_EVERYONE = Demand(mine=True, unanimous=True, all_present=True)


class Served(Protocol):
    def serve(self, demand: Demand, verb: str, *arguments: Any) -> None: ...


class World:
    """Collective to create. With one rank there is nothing to agree on, and requests are served at once."""

    def __init__(self, target: torch.device, timeout: timedelta) -> None:
        self.group = dist.group.WORLD
        self.process = os.getpid()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if self.group else (0, 1)
        self.device: Device = device_for(target)
        self.before_write: list[Callable[[], None]] = []
        self.await_readers: Callable[[], None] = lambda: None  # threads that copy shards; it starts no round
        self.kept_for_others: object = None  # what ranks that are behind may ask for, until all start again
        self.in_lockstep = False  # every rank is making the same writes, so none is announced
        self.locksteps = 0  # how many have begun
        self.computing = False  # inside a training, validation, test or predict step
        self.making_optimizers = False  # `zeros_like(parameter)` is then state, and comes out sharded
        self.served: weakref.WeakValueDictionary[int, Served] = weakref.WeakValueDictionary()
        self.on_missing: Callable[..., object] = lambda *_: None
        self.ranks_on_host = 1
        self._next_id = 0
        self._timeout = timeout
        self._written: Event = None
        self._side_stream: Stream = None
        self._agreement: Agreement | None = None
        self._on_device: dict[str, Collectives] = {}
        if self.size > 1:
            self._on_host = HostCollectives(self.new_host_group())
            hosts = self._all_gather_json(host.identity())
            self.ranks_on_host, pipes = hosts.count(hosts[self.rank]), None
            if self.ranks_on_host == self.size:
                seconds = self._transport_timeout.total_seconds()
                pipes = Pipes.connect(self.rank, self.size, self._all_gather_json, seconds)
                self._on_host = SharedCollectives.try_upgrade(self._on_host, self._all_gather_json, seconds)
            self._agreement = Agreement(Link(self.new_host_group(), pipes), self._serve, timeout.total_seconds())
            atexit.register(self.leave)

    def start(self, target: torch.device, timeout: timedelta) -> None:
        """Begins a Trainer call, and forgives the errors of the last one."""
        self.device, self._timeout = device_for(target), timeout
        self.computing = False
        self._side_stream = self.device.new_stream()
        self._written = None
        if self._agreement is None:
            return
        self._agreement.timeout = timeout.total_seconds()
        self._agreement.standing = []
        self._agreement.collectives_are_queued = self._uses_nccl
        self.meet(START)
        self.kept_for_others = None
        if not self.device.is_host and not self._on_device:
            # Gradients have a communicator to themselves, so that a gather never queues behind them.
            for purpose in ("weights", "gradients"):
                self._on_device[purpose] = self._new_device_collectives()

    @property
    def _uses_nccl(self) -> bool:
        # `get_backend` says "undefined" of a group that was made without naming one.
        return not self.device.is_host and "nccl" in dist.get_backend_config()

    @property
    def _transport_timeout(self) -> timedelta:
        """The agreement enforces the user's timeout, and knows when the others are making progress."""
        return max(self._timeout, timedelta(minutes=30))

    def new_host_group(self) -> dist.ProcessGroup:
        return dist.new_group(backend="gloo", timeout=self._transport_timeout)

    def _new_device_collectives(self) -> Collectives:
        if not self._uses_nccl:
            return StagedCollectives(self._on_host)
        return Collectives(dist.new_group(backend="nccl", timeout=self._timeout, device_id=self.device.target))

    def collectives(self, device: torch.device, purpose: str = "weights") -> Collectives:
        return self._on_host if device.type == "cpu" else self._on_device[purpose]

    def register(self, served: Served) -> int:
        """Gives `served` an id. All ranks must register the same things in the same order."""
        self._next_id += 1
        self.served[self._next_id] = served
        return self._next_id

    def ask(self, requests: Sequence[Request], wait_for_slow_ranks: bool = False) -> None:
        """Has every rank serve the requests. Any rank may call this at any time."""
        if self._agreement:
            self._agreement.ask(requests, wait_for_slow_ranks)
        else:
            for request in requests:
                self._serve(request, _EVERYONE)

    def offer(self, requests: list[Request]) -> None:
        """Replaces the requests that this rank adds to every round."""
        if self._agreement:
            self._agreement.standing = requests

    def _serve(self, request: Request, demand: Demand) -> None:
        served = self.served.get(request[0])
        (self.on_missing if served is None else served.serve)(demand, *request[1:])

    @contextmanager
    def serving(self, demand: Demand) -> Iterator[None]:
        """For another rank's request, a stream that does not wait for compute, which may be blocked on that rank."""
        if demand.mine:
            yield
            return
        with self.device.use(self._side_stream):
            self.device.wait(self._written)
            yield
            self.device.synchronize(self.device.record())

    def mark_written(self) -> None:
        """Notes that the current stream has changed shards."""
        if self._agreement:
            self._written = self.device.record()

    def meet(self, label: str, note: Any = None) -> list[Any]:
        """Waits for all ranks, serving them meanwhile. Returns each one's `note`, a few JSON values."""
        return self._agreement.meet(label, note) if self._agreement else [note]

    def exchange(self, value: Any, label: str) -> list[Any]:
        """Like `meet`, for JSON values of any size."""
        text = json.dumps(value)
        with self.present():
            notes = self.meet(label, text if len(json.dumps(text)) <= _NOTE_BYTES else None)
            return self._all_gather_json(value) if None in notes else [json.loads(note) for note in notes]

    def _all_gather_json(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        text, lengths = json.dumps(value).encode(), allocate(self.size, torch.int64, HOST)
        self._on_host.all_gather(lengths, torch.tensor([len(text)], device=HOST))()
        longest = max(lengths.tolist())
        texts = allocate(self.size * longest, torch.uint8, HOST)
        self._on_host.all_gather(texts, torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8))()
        return [json.loads(row.numpy().tobytes()) for row in texts.view(self.size, longest)]

    def present(self) -> AbstractContextManager:
        """Nothing is served behind the caller's back in this block."""
        return self._agreement.present() if self._agreement else nullcontext()

    def uninterrupted(self) -> AbstractContextManager:
        return signals.uninterrupted()

    def prepare_to_write(self) -> None:
        self.await_readers()
        for callback in tuple(self.before_write):
            callback()

    @contextmanager
    def writing(self, label: str, action: Request | None = None, changes_weights: bool = True) -> Iterator[bool]:
        """Brackets one write to shards. Yields whether every rank is making it; see `Agreement.fence`."""
        if self.in_lockstep:
            yield True
            return
        if changes_weights:
            self.prepare_to_write()
        with self.present():
            yield self._agreement.fence(label, action) if self._agreement else True
            self.mark_written()

    @contextmanager
    def lockstep(self, label: str) -> Iterator[None]:
        """A block that every rank runs alike, so that writes are local and results may stay sharded."""
        if self.in_lockstep:
            yield
            return
        self.prepare_to_write()
        with self.present():
            self._next_id = max(self.meet(label, self._next_id))
            self._set_lockstep(True)
            self.locksteps += 1
            try:
                yield
            finally:
                self._set_lockstep(False)
                self.mark_written()

    def _set_lockstep(self, inside: bool) -> None:
        self.in_lockstep = inside
        if self._agreement:
            self._agreement.is_turn_lent = inside

    def fail(self, error: BaseException) -> None:
        """Tells the ranks that wait for this one why it will not come."""
        if self._agreement:
            self._agreement.failure = f"{type(error).__name__}: {error}"
            self._agreement.standing = []

    def leave(self) -> None:
        """Ends the stand-in, which must not be waiting in gloo when the interpreter shuts down."""
        if self._agreement and self.process == os.getpid():
            atexit.unregister(self.leave)
            if (error := getattr(sys, "last_value", None)) is not None:
                self.fail(error)
            self._agreement.leave()


_world: World | None = None
_inherited: list[World] = []  # freeing a parent's gloo group would wait for threads that a fork does not copy


def current_world() -> World:
    """The world of the last Trainer call, or else one of this process alone."""
    return _world or start_world(HOST, timedelta(minutes=30))


def start_world(target: torch.device, timeout: timedelta) -> World:
    """Collective."""
    global _world
    if _world is None or _world.group is not dist.group.WORLD or _world.process != os.getpid():
        if _world is not None:
            _world.leave()
            if _world.process != os.getpid():
                _inherited.append(_world)
        _world = World(target, timeout)
    _world.start(target, timeout)
    return _world
