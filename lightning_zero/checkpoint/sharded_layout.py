"""Writes the "sharded" layout: a folder with a part for each rank, committed by writing its index."""

import os
from contextlib import ExitStack, suppress
from itertools import accumulate
from zlib import crc32

from lightning_zero.checkpoint import staging
from lightning_zero.checkpoint.archive import ending
from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.file_layout import write_at
from lightning_zero.checkpoint.manifest import INDEX, part_name
from lightning_zero.checkpoint.places import Place
from lightning_zero.checkpoint.plan import Contents, Piece, Plan, in_parallel
from lightning_zero.checkpoint.storages import view_bytes
from lightning_zero.checkpoint.team import Attempt, Team


def claim_shared_folder(attempt: Attempt, stack: ExitStack, folder: Place, save_id: str) -> None:
    """Leaves rank 0's claim in `folder`, and raises on all ranks unless all of them see it."""
    if attempt.team.rank == 0:
        attempt.do(stack.enter_context, staging.claim(folder, save_id, 0))
    attempt.settle()
    if not attempt.do(staging.temporary(folder, save_id, 0).is_file):
        attempt.do(_refuse, folder)
    attempt.settle()


def _refuse(folder: Place) -> None:
    raise CheckpointError(
        f'it does not share {folder} with rank 0, and checkpoint_layout="sharded" needs one folder that all ranks see. '
        'Use checkpoint_layout="file", which keeps a whole checkpoint on each node.'
    )


class ShardedSave:
    """One rank's part in one save. Parts are named for their save, so the old index never meets new data."""

    def __init__(self, team: Team, plan: Plan, contents: Contents, target: Place) -> None:
        self.team, self.plan, self.contents, self.target = team, plan, contents, target
        self.attempt = Attempt(team, f"Saving {target}")
        self.pieces = plan.pieces(team.size)
        self.staged = staging.temporary(target.parent, plan.save_id, "parts") if target.is_local else target

    def run(self) -> bool:
        """Returns whether this rank was a writer."""
        attempt, leads = self.attempt, self.team.rank == 0
        with ExitStack() as stack:
            claim_shared_folder(attempt, stack, self.target.parent, self.plan.save_id)
            if leads:
                stack.callback(self._clean_up)
                attempt.do(self._prepare)
            attempt.settle()
            own = attempt.do(self._write_part) or []
            attempt.settle()
            crcs = self.team.gather(own, to=0)
            if leads:
                attempt.do(self._commit, crcs)
                attempt.do(stack.close)
            attempt.settle()
        return leads

    def _prepare(self) -> None:
        staging.sweep(self.target.parent, self.plan.save_id)
        staging.check_replaceable(self.target)
        if not self.target.is_local and self.target.is_file():
            raise FileExistsError("a file is there, which an object store cannot swap for a folder. Use a new name.")
        self.staged.fs.makedirs(self.staged.path, exist_ok=True)

    def _write_part(self) -> list[int]:
        pieces = [piece for piece in self.pieces if piece.rank == self.team.rank]
        if not pieces:
            return []
        offsets = dict(zip(pieces, accumulate((piece.size for piece in pieces), initial=0), strict=False))
        with (self.staged / part_name(self.plan.save_id, self.team.rank)).create() as file:

            def one(piece: Piece) -> int:
                data = view_bytes(self.contents.read(piece))
                crc = crc32(data)
                if self.staged.is_local:
                    write_at(file.fileno(), data, offsets[piece])
                else:
                    file.write(data)
                return crc

            return list(in_parallel(one, pieces) if self.staged.is_local else map(one, pieces))

    def _commit(self, crcs: list[list[int]]) -> None:
        parts = [part_name(self.plan.save_id, rank) for rank, own in enumerate(crcs) if own]
        if missing := [name for name in parts if not (self.staged / name).is_file()]:
            raise CheckpointError(f"{missing[0]} has vanished. Is another job saving to {self.target.parent}?")
        with (self.staged / INDEX).create() as file:
            file.write(ending([], self.plan.manifest("sharded", self.pieces, crcs).records(self.contents.pickle)))
        if not self.target.is_local:
            return
        if self.target.is_link or not (self.target / INDEX).is_file():
            staging.sync_folder(self.staged)
            staging.replace(self.staged, self.target)
            return
        # No portable call swaps two folders, so the new parts move in beside the old ones.
        for name in parts:
            os.rename((self.staged / name).path, (self.target / name).path)
        staging.sync_folder(self.target)
        staging.replace(self.staged / INDEX, self.target / INDEX)

    def _clean_up(self) -> None:
        """Drops the old parts after a commit, and the new ones after a failure."""
        if not self.target.is_link:
            with suppress(CheckpointError):
                staging.drop_unused_parts(self.target, spare=set())
        if self.target.is_local:
            staging.destroy(self.staged)
