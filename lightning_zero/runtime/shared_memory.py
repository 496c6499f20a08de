"""Collectives between CPU ranks of one host, through memory that they share.

The memory is an anonymous file: it has no name that could outlive the ranks, does not count against `/dev/shm`, and can
be opened only by its user's processes.
"""

import mmap
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from lightning_zero.runtime.collectives import Finish, HostCollectives, finished

# What a rank hands over between two signals. It stays in the last-level cache until it is added.
_OUTBOX_BYTES = 2**22
Exchange = Callable[[Any, str], list[Any]]


def map_together(size: int, rank: int, exchange: Exchange) -> Tensor | None:
    """Collective. The same zeroed bytes on every rank, or None if one cannot open them, as from another container."""
    memory, offer = None, None
    with ExitStack() as stack:
        if rank == 0:
            name = f"lightning-zero-{secrets.token_hex(8)}"
            descriptor = os.memfd_create(name)
            stack.callback(os.close, descriptor)
            os.fchmod(descriptor, 0o600)
            os.ftruncate(descriptor, max(size, 1))
            offer = f"/proc/{os.getpid()}/fd/{descriptor}", name
        path, name = exchange(offer, "shared memory")[0]
        with suppress(OSError):
            if name in os.readlink(path):  # in another PID namespace, the path names some other file
                with open(path, "r+b") as file:
                    memory = mmap.mmap(file.fileno(), 0)
        if not all(exchange(memory is not None, "shared memory")):
            return None
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.uint8)


class SharedCollectives(HostCollectives):
    def __init__(self, host: HostCollectives, outboxes: Tensor, exchange: Exchange) -> None:
        super().__init__(host.group)
        self._exchange = exchange
        # Two turns, so that a signal also says that the last turn but one has been read.
        self._outboxes = outboxes.view(2, self.size, self.size, -1)
        self._turn = 0
        self._signals = outboxes.new_zeros(self.size, 1).unbind()

    @classmethod
    def try_upgrade(cls, host: HostCollectives, exchange: Exchange) -> HostCollectives:
        """Collective."""
        piece = _OUTBOX_BYTES // (host.size - 1) // 64 * 64
        outboxes = map_together(2 * host.size**2 * piece, host.rank, exchange)
        return host if outboxes is None else cls(host, outboxes, exchange)

    def shared_buffers(self, sizes: Sequence[int]) -> Sequence[Tensor | None]:
        starts = list(accumulate((-(-size // 64) * 64 for size in sizes), initial=0))
        memory = map_together(starts[-1], self.rank, self._exchange)
        if memory is None:
            return super().shared_buffers(sizes)
        return [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    def signal(self) -> Finish:
        return self._swap(self._signals, [self._signals[self.rank]] * self.size)

    def reduce_scatter(self, out: Tensor, packed: Tensor) -> Finish:
        rows, outboxes = packed.view(self.size, len(out)), self._outboxes.view(out.dtype)
        peers, piece = [peer for peer in range(self.size) if peer != self.rank], outboxes.shape[-1]
        for start in range(0, len(out), piece):
            self._turn ^= 1
            parts, total = rows[:, start : start + piece].unbind(), out[start : start + piece]
            boxes = outboxes[self._turn, :, :, : len(total)]
            for peer in peers:
                boxes[self.rank, peer].copy_(parts[peer])
            self.signal()()
            torch.add(parts[self.rank], boxes[peers[0], self.rank], out=total)
            for peer in peers[1:]:
                total.add_(boxes[peer, self.rank])
        return finished
