"""What ranks tell each other in a round of the agreement, and how it travels."""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_zero.errors import RankLost
from lightning_zero.runtime.local_files import Pipes

Request = tuple[Any, ...]  # the id of something served, a verb, and the verb's arguments
_MESSAGE_BYTES = 2048
_TEXT_BYTES = 400


class Stance(IntEnum):
    ASKING = 0
    WRITING = 1
    MEETING = 2
    ABSENT = 3
    FAILED = 4
    LEAVING = 5


class Message(NamedTuple):
    stance: Stance
    label: str = ""
    note: Any = None
    requests: Sequence[Request] = ()
    urgent: bool = False
    failure: str = ""
    issued: int = 0  # collectives started on the default group since a meeting


def _shortened(text: str) -> str:
    """Bounded, and still different for different texts."""
    if len(text) <= _TEXT_BYTES // 6:
        return text
    if len(encoded := json.dumps(text)) <= _TEXT_BYTES:
        return text
    kept = text[:_TEXT_BYTES]
    while len(json.dumps(kept)) > _TEXT_BYTES:
        kept = kept[: len(kept) * 7 // 8]
    return f"{kept}... [{zlib.crc32(encoded.encode()):08x}]"


class Link:
    """Each rank sends its message straight to every other, so each notices a dead peer for itself."""

    def __init__(self, group: dist.ProcessGroup, pipes: Pipes | None) -> None:
        self._group, self._pipes, self.rank = group, pipes, group.rank()
        self._peers = [peer for peer in range(group.size()) if peer != self.rank]
        self._texts = [bytearray(_MESSAGE_BYTES) for _ in range(group.size())]
        with torch.inference_mode(False):
            self._tensors = [[torch.frombuffer(text, dtype=torch.uint8)] for text in self._texts]

    def swap(self, own: Message) -> list[Message]:
        own = own._replace(label=_shortened(own.label), failure=_shortened(own.failure))
        text = json.dumps(own, separators=(",", ":")).encode().ljust(_MESSAGE_BYTES)
        assert len(text) == _MESSAGE_BYTES, "notes and requests are small; large values go through `World.exchange`"
        self._texts[self.rank][:] = text
        peer, works = self.rank, []
        try:
            if self._pipes:
                for peer in self._peers:
                    with suppress(BrokenPipeError):  # the others must still hear from this rank
                        self._pipes.send(peer, text)
                for peer in self._peers:
                    self._texts[peer][:] = self._pipes.receive(peer, _MESSAGE_BYTES)
            else:
                for peer in self._peers:
                    works.append((peer, self._group.recv(self._tensors[peer], peer, 0)))
                    works.append((peer, self._group.send(self._tensors[self.rank], peer, 0)))
                for peer, work in works:  # noqa: B007
                    work.wait()
        except (RuntimeError, ConnectionError) as error:
            raise RankLost(f"Rank {peer} has exited or stopped answering") from error
        return [_decoded(text) for text in self._texts]


def _decoded(text: bytearray) -> Message:
    stance, label, note, requests, *rest = json.loads(text.rstrip())
    return Message(Stance(stance), label, note, [tuple(request) for request in requests], *rest)


def describe(messages: list[Message]) -> str:
    """Which rank waits for what."""
    least = min(message.issued for message in messages if message.stance is not Stance.ASKING)
    ranks: dict[str, list[str]] = {}
    for rank, message in enumerate(messages):
        doing = {
            Stance.ASKING: "reads weights",
            Stance.WRITING: f"waits to write ({message.label})",
            Stance.MEETING: f"waits for {message.label}",
            Stance.ABSENT: "is in a torch.distributed collective" if message.issued > least else "is elsewhere",
            Stance.FAILED: "has failed",
            Stance.LEAVING: "has exited",
        }[message.stance]
        ranks.setdefault(f"{doing} after {message.failure}" if message.failure else doing, []).append(str(rank))
    return "; ".join(f"rank {', '.join(numbers)} {doing}" for doing, numbers in ranks.items())
