"""How the ranks talk during a save. They use a group of their own, so a save can run beside training."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_zero.checkpoint.errors import CheckpointError, describe
from lightning_zero.checkpoint.storages import new_bytes, view_bytes
from lightning_zero.errors import RankLost

T = TypeVar("T")
# A slow disk is no failure. A dead peer ends the wait by closing its connections.
_PATIENCE = timedelta(days=7)
_NEVER_SENT = 1  # a tag


def raise_first_failure(failures: Sequence[str | None], own: BaseException | None, doing: str) -> None:
    """Raises the same error on every rank, given what each rank's attempt ended with."""
    for rank, failure in enumerate(failures):
        if failure is not None:
            where = f" on rank {rank}" if len(failures) > 1 else ""
            raise CheckpointError(f"{doing} failed{where}: {failure}") from own


class Team:
    def __init__(self, group: ProcessGroup | None = None) -> None:
        self._group, self._lost = group, ""
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def send(self, data: Tensor, peer: int) -> None:
        with self._talking_to(peer) as group:
            group.send([data], peer, 0).wait(_PATIENCE)

    def receive(self, data: Tensor, peer: int) -> Tensor:
        with self._talking_to(peer) as group:
            group.recv([data], peer, 0).wait(_PATIENCE)
        return data

    @contextmanager
    def _talking_to(self, peer: int) -> Iterator[ProcessGroup]:
        # After a loss the other ranks are at unknown points, and would misread any further message.
        if self._lost:
            raise RankLost(self._lost)
        assert self._group is not None
        try:
            yield self._group
        except RuntimeError as error:
            self._lost = f"Rank {peer}, or a rank that it waited for, died or exited during a save or load."
            self._hang_up(self._group)
            raise RankLost(self._lost) from error

    def _hang_up(self, group: ProcessGroup) -> None:
        """Ends the waits of the ranks that talk only to this one. gloo closes a group when a receive times out."""
        for peer in set(range(self.size)) - {self.rank}:
            with suppress(RuntimeError):
                group.recv([new_bytes(1)], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def _send_value(self, value: Any, peers: range | list[int]) -> None:
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        for peer in peers:
            self.send(torch.tensor([len(data)], device="cpu"), peer)
            self.send(data, peer)

    def _receive_value(self, peer: int) -> Any:
        size = int(self.receive(torch.tensor([0], device="cpu"), peer))
        return json.loads(bytes(view_bytes(self.receive(new_bytes(size), peer))))

    def broadcast(self, value: T) -> T:
        if self.rank:
            return self._receive_value(0)
        self._send_value(value, range(1, self.size))
        return value

    def gather(self, value: T, to: int) -> list[T]:
        """Every rank's value on rank `to`, and an empty list on the others."""
        if self.rank != to:
            self._send_value(value, [to])
            return []
        return [value if peer == to else self._receive_value(peer) for peer in range(self.size)]

    def share(self, value: T) -> list[T]:
        return self.broadcast(self.gather(value, to=0))


class Attempt:
    """One rank's share of a save. After an error it does no more work, but goes on answering the other ranks."""

    def __init__(self, team: Team, doing: str) -> None:
        self.team, self._doing = team, doing
        self._error: Exception | None = None

    def do(self, action: Callable[..., T], *arguments: Any) -> T | None:
        if self._error is None:
            try:
                return action(*arguments)
            except Exception as error:
                self._error = error
        return None

    def settle(self) -> None:
        """Waits for all ranks. If one has failed, all raise its error."""
        failures = self.team.share(None if self._error is None else describe(self._error))
        raise_first_failure(failures, self._error, self._doing)
