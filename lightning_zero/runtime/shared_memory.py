"""Collectives between CPU ranks of one host, through memory that they share."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

from lightning_zero.errors import RankLost
from lightning_zero.runtime.collectives import Finish, HostCollectives, finished
from lightning_zero.runtime.local_files import Exchange, Pipes, map_together

# What a rank hands over between two signals. It stays in the last-level cache until it is added.
_OUTBOX_BYTES = 2**22


class SharedCollectives(HostCollectives):
    def __init__(self, host: HostCollectives, outboxes: Tensor, pipes: Pipes, exchange: Exchange) -> None:
        super().__init__(host.group)
        self._pipes, self._exchange = pipes, exchange
        self._peers = [peer for peer in range(self.size) if peer != self.rank]
        # Two turns, so that a signal also says that the last turn but one has been read.
        self._outboxes = outboxes.view(2, self.size, self.size, -1)
        self._turn = self._sent = self._heard = 0
        self._hearing = threading.Lock()  # the stand-in signals too

    @classmethod
    def try_upgrade(cls, host: HostCollectives, exchange: Exchange, timeout: float) -> HostCollectives:
        """Collective."""
        piece = _OUTBOX_BYTES // (host.size - 1) // 64 * 64
        outboxes = map_together(2 * host.size**2 * piece, host.rank, exchange)
        pipes = Pipes.connect(host.rank, host.size, exchange, timeout)
        return host if outboxes is None or pipes is None else cls(host, outboxes, pipes, exchange)

    def shared_buffers(self, sizes: Sequence[int]) -> Sequence[Tensor | None]:
        starts = list(accumulate((-(-size // 64) * 64 for size in sizes), initial=0))
        memory = map_together(starts[-1], self.rank, self._exchange)
        if memory is None:
            return super().shared_buffers(sizes)
        return [memory[start : start + size] for start, size in zip(starts, sizes, strict=False)]

    def signal(self) -> Finish:
        for peer in self._peers:
            with suppress(BrokenPipeError):  # it shows when the peer's own signal is awaited
                self._pipes.send(peer, b".")
        self._sent = number = self._sent + 1

        def finish() -> None:
            with self._hearing:
                try:
                    while self._heard < number:
                        for peer in self._peers:
                            self._pipes.receive(peer, 1)
                        self._heard += 1
                except ConnectionError as error:
                    raise RankLost(f"{error}.") from None

        return finish

    def reduce_scatter(self, out: Tensor, packed: Tensor) -> Finish:
        rows, outboxes = packed.view(self.size, len(out)), self._outboxes.view(out.dtype)
        piece = outboxes.shape[-1]
        for start in range(0, len(out), piece):
            self._turn ^= 1
            parts, total = rows[:, start : start + piece].unbind(), out[start : start + piece]
            boxes = outboxes[self._turn, :, :, : len(total)]
            for peer in self._peers:
                boxes[self.rank, peer].copy_(parts[peer])
            self.signal()()
            torch.add(parts[self.rank], boxes[self._peers[0], self.rank], out=total)
            for peer in self._peers[1:]:
                total.add_(boxes[peer, self.rank])
        return finished
