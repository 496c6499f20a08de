"""Finds the newest whole checkpoint on any rank's disk, and gives a copy to the disks that lack it."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import NamedTuple

from lightning_zero.checkpoint import staging
from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.manifest import PART, new_save_id
from lightning_zero.checkpoint.places import OpenFile, Place
from lightning_zero.checkpoint.reader import open_checkpoint
from lightning_zero.checkpoint.restore import link_destination
from lightning_zero.checkpoint.saver import current_saver
from lightning_zero.checkpoint.storages import BLOCK, new_bytes, view_bytes
from lightning_zero.checkpoint.team import Attempt, Team
from lightning_zero.runtime.world import current_world


@dataclass(frozen=True)
class Search:
    """Names in `folder` that match `last` are candidates. Those that match `others` stand in for a lost link."""

    folder: str
    last: str
    others: str | None = None


class _Found(NamedTuple):
    saved_at: float
    path: str
    destination: str
    identity: str


def _is_committed(place: Place) -> bool:
    if place.is_file():
        return True
    # In an object store, the parts of a first save are visible before its index.
    return place.is_folder() and (place.is_local or not all(PART.fullmatch(each.name) for each in place.children()))


def _candidates(search: Search) -> Iterator[str]:
    children = Place.of(search.folder).children()
    named_last = [child for child in children if re.fullmatch(search.last, child.name)]
    chosen = [child for child in named_last if _is_committed(child)]
    if search.others and (not chosen or len(chosen) < len(named_last)):
        chosen += [child for child in children if re.fullmatch(search.others, child.name) and _is_committed(child)]
    if not chosen and (broken := [child for child in named_last if child.is_link]):
        raise CheckpointError(f"{broken[0]} is a link to {broken[0].resolved()}, which is gone. Restore or remove it.")
    return (os.path.join(search.folder, child.name) for child in chosen)


def _newest_here(searches: Sequence[Search]) -> _Found | None:
    def found(path: str) -> _Found:
        source = open_checkpoint(path)
        return _Found(source.saved_at, path, link_destination(path), source.identity)

    every = (found(path) for search in searches for path in _candidates(search))
    return max(every, key=lambda each: each.saved_at, default=None)


def find_last(searches: Sequence[Search]) -> str | None:
    """Collective. Returns a path that every rank can open, or None if no rank has a checkpoint."""
    world, saver = current_world(), current_saver()
    saver.finish()
    own = saver.together(partial(_newest_here, searches), 'Looking for the "last" checkpoint')
    offers = {rank: _Found(*each) for rank, each in enumerate(world.exchange(own, "the last checkpoint")) if each}
    if not offers:
        return None
    holder = max(offers, key=lambda rank: offers[rank].saved_at)
    newest = offers[holder]
    lacks, is_file = zip(*world.exchange(_compare(newest), "the last checkpoint"), strict=True)
    if any(lacks):
        if not is_file[holder]:
            ranks = [rank for rank, lacking in enumerate(lacks) if lacking]
            raise CheckpointError(
                f"The newest checkpoint is {newest.path} on rank {holder}, but ranks {ranks} cannot see it. "
                "Copy it to their nodes."
            )
        saver.run(partial(_copy_around, place=Place.of(newest.destination), holder=holder, lacks=lacks))
    return newest.path if holder == 0 else newest.destination


def _compare(newest: _Found) -> tuple[bool, bool]:
    """Whether this rank lacks the checkpoint, and whether what it has there is a local file."""
    place = Place.of(newest.destination)
    try:
        return open_checkpoint(newest.destination).identity != newest.identity, place.is_local and place.is_file()
    except CheckpointError:
        return True, False


def _copy_around(team: Team, place: Place, holder: int, lacks: Sequence[bool]) -> None:
    """A node's copy is older after a kill between two disks' commits, and gone when the node is a new one."""
    attempt, save_id = Attempt(team, f"Copying {place} from rank {holder}"), team.broadcast(new_save_id())
    staged = staging.temporary(place.parent, save_id, team.rank)
    with ExitStack() as stack:
        if lacks[team.rank]:
            attempt.do(stack.enter_context, staging.claim(place.parent, save_id, team.rank))
        source = attempt.do(OpenFile, place) if team.rank == holder else None
        attempt.settle()
        is_writer = (attempt.do(staging.claimants, place.parent, save_id) or [])[:1] == [team.rank]
        sizes, are_writers = zip(*team.share((source and source.size, is_writer)), strict=True)
        with ExitStack() as writing:
            file = attempt.do(writing.enter_context, staged.create()) if is_writer else None
            for offset in range(0, sizes[holder], BLOCK):
                block = new_bytes(min(BLOCK, sizes[holder] - offset))
                if source is not None:
                    attempt.do(source.fill, view_bytes(block), offset)
                    for writer in compress(range(team.size), are_writers):
                        team.send(block, writer)
                elif is_writer:
                    team.receive(block, holder)
                if file is not None:
                    attempt.do(file.write, view_bytes(block))
            attempt.do(writing.close)
            attempt.settle()
        if is_writer:
            attempt.do(staging.replace, staged, place)
        attempt.do(stack.close)
        attempt.settle()
