"""How ranks that run different code still start the same collectives in the same order.

Ranks talk in *rounds*. In a round each rank says where it stands and what it asks for, and all then serve the union
of the requests. A rank that is busy elsewhere is spoken for by its *stand-in*, a background thread.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch.distributed as dist

from lightning_zero.errors import RankLost, RanksDisagree
from lightning_zero.runtime.messages import Link, Message, Request, Stance, describe
from lightning_zero.runtime.signals import uninterrupted
from lightning_zero.torch_internals import collectives_issued

HEARTBEAT_SECONDS = 0.1
# A rank that is merely late will ask for the same thing, and being served now would double the traffic.
PATIENCE_SECONDS = 0.25
# An asynchronous collective can put a rank ahead of the others for a while.
STALEMATE_SECONDS = 15.0
# A rank that failed inside a collective has peers that cannot answer until it has gone.
_FAREWELL_SECONDS = 2.0
START = "the start of a Trainer call"  # a meeting that any rank may come to after an error
_REQUESTS_PER_ROUND = 8
_LOST_HINT = "To read weights on one rank, first call `full_state_dict(module)` on every rank."


class Demand(NamedTuple):
    """Who wants a request served."""

    mine: bool
    unanimous: bool
    all_present: bool


class Agreement:
    def __init__(self, link: Link, serve: Callable[[Request, Demand], None], timeout: float) -> None:
        self.timeout = timeout
        self.collectives_are_queued = False  # the user's return at once and block a stream, as NCCL's do
        self.standing: list[Request] = []  # repeated in every round until their owner withdraws them
        self.failure = ""
        # While an optimizer holds the turn, autograd may gather for it from a GPU's own thread.
        self.is_turn_lent = False
        self._link, self._serve = link, serve
        self._turn = threading.RLock()
        self._wants_turn = False
        self._last_round = time.monotonic()
        self._impatient = False
        self._lost = ""
        self._leaving = threading.Event()
        self._default_group = dist.group.WORLD
        self._issued_base = collectives_issued(self._default_group)
        self._thread = threading.Thread(target=self._stand_in, name="zero-stand-in", daemon=True)
        self._thread.start()

    def _issued(self) -> int:
        return collectives_issued(self._default_group) - self._issued_base

    @contextmanager
    def present(self) -> Iterator[None]:
        """Keeps the stand-in out, so that nothing is served while the caller changes it."""
        if self.is_turn_lent:
            yield
            return
        self._wants_turn = True
        with self._turn:
            self._wants_turn = False
            yield

    def ask(self, requests: Sequence[Request], wait_for_slow_ranks: bool = False) -> None:
        """Returns when the requests have been served on every rank, if need be by stand-ins.

        With `wait_for_slow_ranks`, a stand-in will do only for a rank that cannot come before this one goes on.
        """
        with self.present():
            for start in range(0, max(len(requests), 1), _REQUESTS_PER_ROUND):
                since, issued = time.monotonic(), self._issued()
                messages: list[Message] = []
                while True:
                    waited = time.monotonic() - since
                    urgent = any(_is_blocked(message, issued) for message in messages)
                    if not wait_for_slow_ranks or waited > self.timeout:
                        urgent = urgent or self._impatient or waited > PATIENCE_SECONDS
                    asked = [*requests[start : start + _REQUESTS_PER_ROUND], *self.standing]
                    messages = self._round(Message(Stance.ASKING, requests=asked, urgent=urgent, issued=issued))
                    if messages[self._link.rank].stance is Stance.ASKING and _are_served(messages):
                        break
                self._impatient = not _all_present(messages)

    def meet(self, label: str, note: Any = None) -> list[Any]:
        """Serves the others until all have come with the same label. Returns each rank's small note."""
        for messages in self._wait(Stance.MEETING, label, note):
            if all(message.stance is Stance.MEETING for message in messages):
                # gloo also counts sends and receives, in which ranks may differ. NCCL's counts stay comparable.
                if label == START or not self.collectives_are_queued:
                    self._issued_base += self._issued()
                self.failure = ""
                if any(message.label != messages[0].label for message in messages):
                    raise RanksDisagree(f"The ranks cannot go on: {describe(messages)}.")
                break
        return [message.note for message in messages]

    def fence(self, label: str, action: Request | None = None) -> bool:
        """Waits until no rank can still read the values that the caller is about to overwrite.

        Rank 0's `action` is then served everywhere. Returns whether all ranks came to make the same write.
        """
        for messages in self._wait(Stance.WRITING, label, action):
            if messages[self._link.rank].stance is Stance.WRITING and _is_fence_open(messages):
                break
        return _is_same_write(messages)

    def leave(self) -> None:
        """Serves reads until the other ranks have finished too. After an error, it only tells them the cause."""
        self._leaving.set()
        self._thread.join(_FAREWELL_SECONDS if self.failure else None)

    def _wait(self, stance: Stance, label: str, note: Any) -> Iterator[list[Message]]:
        """Yields round after round, and raises once waiting is hopeless."""
        handling = sys.exception()
        failure = f"{type(handling).__name__}: {handling}" if handling else ""
        issued, since = self._issued(), time.monotonic()
        # Ranks that have all caught the same error may go on together.
        hopeless = (Stance.LEAVING,) if self.failure or label == START else (Stance.LEAVING, Stance.FAILED)
        stuck_since = None
        self._impatient = False
        while True:
            with self.present():
                messages = self._round(Message(stance, label, note, list(self.standing), False, failure, issued))
            yield messages
            now = time.monotonic()
            if any(message.stance is Stance.ASKING for message in messages):
                since = now
            if any(message.stance in hopeless for message in messages):
                raise RankLost(f"The ranks cannot go on: {describe(messages)}. {_LOST_HINT}")
            if not any(message.stance is Stance.ABSENT and message.issued > issued for message in messages):
                stuck_since = None
            elif stuck_since is None:
                stuck_since = now
            if now - since > self.timeout or now - (stuck_since or now) > STALEMATE_SECONDS:
                raise RanksDisagree(f"The ranks cannot go on: {describe(messages)}.")

    def _round(self, own: Message) -> list[Message]:
        if self._lost:
            raise RankLost(f"{self._lost}. {_LOST_HINT}")
        with uninterrupted():
            try:
                messages = self._link.swap(own)
            except RankLost as error:
                self._lost = str(error)
                raise RankLost(f"{error}. {_LOST_HINT}") from error.__cause__
            self._last_round = time.monotonic()
            if self.collectives_are_queued:
                messages = _as_if_blocking(messages)
                own = messages[self._link.rank]
            if _is_parting(messages):
                self._lost = f"The ranks have parted: {describe(messages)}"
                if own.stance is not Stance.LEAVING:
                    raise RankLost(f"{self._lost}. {_LOST_HINT}")
            elif _are_served(messages):
                self._serve_all(messages, own)
            first = messages[0]
            if first.stance is Stance.WRITING and first.note and _is_fence_open(messages):
                self._serve(tuple(first.note), Demand(own.stance is Stance.WRITING, _is_same_write(messages), True))
        return messages

    def _serve_all(self, messages: list[Message], own: Message) -> None:
        askers: dict[Request, int] = {}
        for message in messages:
            for request in dict.fromkeys(message.requests):
                askers[request] = askers.get(request, 0) + 1
        is_level = not self.collectives_are_queued or len({message.issued for message in messages}) == 1
        all_present = is_level and _all_present(messages)
        for request, count in askers.items():
            self._serve(request, Demand(request in own.requests, count == len(messages), all_present))

    def _stand_in(self) -> None:
        serving = False
        while not self._lost:
            if not serving:
                self._leaving.wait(HEARTBEAT_SECONDS)
            leaving = self._leaving.is_set()
            due = serving or leaving or time.monotonic() - self._last_round >= HEARTBEAT_SECONDS
            serving = False
            if due and not self._wants_turn and self._turn.acquire(blocking=False):
                try:
                    stance = Stance.LEAVING if leaving else Stance.FAILED if self.failure else Stance.ABSENT
                    messages = self._round(Message(stance, failure=self.failure, issued=self._issued()))
                    serving = any(message.urgent for message in messages)
                except Exception as error:  # the main thread raises it, if it needs the others again
                    self._lost = self._lost or f"Serving another rank failed ({type(error).__name__}: {error})"
                finally:
                    self._turn.release()


def _as_if_blocking(messages: list[Message]) -> list[Message]:
    """A rank that has queued a collective which another has yet to start is absent until that one has.

    Its requests would wait on its stream behind that collective, and hold up the gathers that the other needs first.
    """
    least = min((each.issued for each in messages if each.stance not in (Stance.FAILED, Stance.LEAVING)), default=0)
    is_held_back = (each.stance in (Stance.ASKING, Stance.WRITING) and each.issued > least for each in messages)
    return [
        Message(Stance.ABSENT, issued=each.issued) if held_back else each
        for each, held_back in zip(messages, is_held_back, strict=True)
    ]


def _all_present(messages: list[Message]) -> bool:
    return all(message.stance not in (Stance.ABSENT, Stance.FAILED) for message in messages)


def _are_served(messages: list[Message]) -> bool:
    return _all_present(messages) or any(message.urgent for message in messages)


def _is_blocked(message: Message, issued: int) -> bool:
    """An absent rank that has started a later collective is past this point, and waits for the others there."""
    return message.stance is Stance.FAILED or (message.stance is Stance.ABSENT and message.issued > issued)


def _is_fence_open(messages: list[Message]) -> bool:
    issued = max(message.issued for message in messages if message.stance is Stance.WRITING)
    return all(
        message.stance in (Stance.WRITING, Stance.MEETING, Stance.LEAVING)
        or (message.stance is Stance.ABSENT and _is_blocked(message, issued))
        for message in messages
    )


def _is_same_write(messages: list[Message]) -> bool:
    return all(message.stance is Stance.WRITING and message.label == messages[0].label for message in messages)


def _is_parting(messages: list[Message]) -> bool:
    """Whether the ranks that are leaving stop serving: one failed, all are done, or one waits in vain for them."""
    leaving = [message for message in messages if message.stance is Stance.LEAVING]
    return bool(leaving) and (
        len(leaving) == len(messages)
        or any(message.failure for message in leaving)
        or max(message.issued for message in messages) > min(message.issued for message in leaving)
    )
