"""Memory and pipes that the ranks of one host open together.

They have no name that could outlive the ranks, do not count against `/dev/shm`, and only their user can open them.
"""

import mmap
import os
import select
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, BinaryIO

import torch
from torch import Tensor

Exchange = Callable[[Any], list[Any]]  # collective: every rank's value


def _offer(descriptor: int) -> list[Any]:
    status = os.fstat(descriptor)
    return [f"/proc/{os.getpid()}/fd/{descriptor}", status.st_dev, status.st_ino]


def _accept(offer: list[Any], mode: str) -> BinaryIO | None:
    path, *identity = offer
    with suppress(OSError):
        status = os.stat(path)
        if [status.st_dev, status.st_ino] == identity:  # in another PID namespace, the path names some other file
            return open(path, mode, buffering=0)  # type: ignore[return-value]
    return None


def map_together(size: int, rank: int, exchange: Exchange) -> Tensor | None:
    """Collective. The same zeroed bytes on every rank, or None if one cannot open them, as from another container."""
    offer = None
    with ExitStack() as stack:
        if rank == 0:
            descriptor = os.memfd_create("lightning-zero")
            stack.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, max(size, 1))
            offer = _offer(descriptor)
        if file := _accept(exchange(offer)[0], "r+b"):
            stack.enter_context(file)
        if not all(exchange(file is not None)) or file is None:
            return None
        with torch.inference_mode(False):
            return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


class Pipes:
    """One from each rank to each other. A short message takes a tenth of the time that it takes through gloo."""

    def __init__(self, incoming: dict[int, BinaryIO], outgoing: dict[int, Any], timeout: float) -> None:
        self._incoming, self._outgoing, self._timeout_ms = incoming, outgoing, 1000 * timeout
        self._polls = {peer: select.poll() for peer in incoming}
        for peer, poll in self._polls.items():
            poll.register(incoming[peer], select.POLLIN)

    @classmethod
    def connect(cls, rank: int, size: int, exchange: Exchange, timeout: float) -> "Pipes | None":
        """Collective."""
        ends = {peer: os.pipe() for peer in range(size) if peer != rank}
        incoming: dict[int, BinaryIO] = {peer: open(read, "rb", buffering=0) for peer, (read, _) in ends.items()}  # noqa: SIM115
        offers = exchange([_offer(ends[peer][1]) if peer in ends else None for peer in range(size)])
        outgoing = {peer: _accept(offers[peer][rank], "wb") for peer in ends}
        connected = all(exchange(all(outgoing.values())))
        for _, write in ends.values():  # the peer now holds the only writing end, so its exit shows
            os.close(write)
        if connected:
            return cls(incoming, outgoing, timeout)
        for file in filter(None, [*incoming.values(), *outgoing.values()]):
            file.close()
        return None

    def send(self, peer: int, data: bytes) -> None:
        """At most `select.PIPE_BUF` bytes, which arrive in one piece."""
        self._outgoing[peer].write(data)

    def receive(self, peer: int, size: int) -> bytes:
        if self._polls[peer].poll(self._timeout_ms) and (data := self._incoming[peer].read(size)):
            return data
        raise ConnectionError(f"Rank {peer} has exited or stopped answering")
