"""Runs a process's saves and removals in order on a thread, so that no signal or exception cuts one short."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from lightning_zero.checkpoint import staging
from lightning_zero.checkpoint.errors import CheckpointError, describe
from lightning_zero.checkpoint.file_layout import FileSave
from lightning_zero.checkpoint.manifest import new_save_id
from lightning_zero.checkpoint.packing import Packed, pack
from lightning_zero.checkpoint.places import PathLike, Place
from lightning_zero.checkpoint.plan import Contents, Plan
from lightning_zero.checkpoint.sharded_layout import ShardedSave, claim_shared_folder
from lightning_zero.checkpoint.snapshot import Snapshot, as_bytes
from lightning_zero.checkpoint.storages import Storage
from lightning_zero.checkpoint.team import Attempt, Team, raise_first_failure
from lightning_zero.errors import RankLost, RanksDisagree
from lightning_zero.runtime import progress
from lightning_zero.runtime.device import HOST
from lightning_zero.runtime.profiling import profiled
from lightning_zero.runtime.world import World, current_world
from lightning_zero.sharding.shard import Shard

T = TypeVar("T")
_SAVERS: "weakref.WeakKeyDictionary[World, Saver]" = weakref.WeakKeyDictionary()


def current_saver() -> "Saver":
    world = current_world()
    if world not in _SAVERS:
        _SAVERS[world] = Saver(world)
    return _SAVERS[world]


class Saver:
    """Methods are collective unless they say otherwise."""

    def __init__(self, world: World) -> None:
        self._world: World = weakref.proxy(world)
        self._team = Team() if world.size == 1 else None
        self._last_job: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._snapshot: Callable[[], Snapshot | None] = lambda: None
        self._snapshot_buffers: weakref.WeakKeyDictionary[Shard, Tensor] = weakref.WeakKeyDictionary()
        self._is_writer = False
        self._pruned: set[str] = set()
        self._pending: list[str] = []
        world.await_readers = self._finish_snapshot

    def save(self, checkpoint: Any, path: PathLike, layout: str, background: bool = False, label: str = "") -> None:
        """Saves to rank 0's `path`, with rank 0's values for all that is not sharded.

        Ranks whose `label`s differ are not at the same point of training, and all raise.
        """
        if not background or self._snapshot() is None:
            self.wait()
        packed, error = Packed(b"", []), None
        try:
            packed = pack(checkpoint)
        except Exception as caught:
            error = caught
        with self._world.uninterrupted():
            try:
                offers = self._meet([os.fspath(path), error and describe(error)], f"save_checkpoint{label}")
            except (RanksDisagree, RankLost) as absence:
                raise CheckpointError(
                    f"Nothing was saved to {path}. {absence} Each rank holds a part of the state, so call "
                    "save_checkpoint on every rank, at the same step, and not under `if trainer.is_global_zero`."
                ) from absence
            path = offers[0][0]
            raise_first_failure([failure for _, failure in offers], error, f"Saving {path}")
            target, shards = Place.of(path), self._hold(packed, background)
            self._pending.append(target.path)
            if background and target.is_local:
                with suppress(OSError):  # Lightning may put a link there at once. The save reports any failure.
                    os.makedirs(target.parent.path, exist_ok=True)
            self._enqueue(partial(self._write, packed, shards, target, layout))
            self._enqueue(partial(self._pruned.discard, path))
            if not background:
                with progress.showing(f"Saving {path}"):
                    self.wait()
                self._raise_failure()

    def remove(self, path: PathLike) -> None:
        """Not collective. Rank 0's choice counts, and the other disks follow it when the ranks next meet here."""
        if self._world.rank == 0:
            self._enqueue(partial(self._remove, Place.of(path), os.fspath(path)))
            if not self._pending:
                self.wait()

    def finish(self) -> None:
        """Completes all saves and removals. If one has failed, every rank raises."""
        self.wait()
        if self._team is not None:
            self._meet(None, "the end of saving")
            self.wait()

    def wait(self) -> None:
        """Not collective. Waits until the thread is idle."""
        if self._last_job is not None:
            self._last_job.join()
        self._last_job = None
        self._pending.clear()

    def release_buffers(self) -> None:
        """Not collective. Frees what background saves copy into, once those under way are done with it."""
        self._snapshot_buffers.clear()

    def is_pending(self, path: PathLike) -> bool:
        """Not collective. Whether a background save to `path` may be under way."""
        return Place.of(path).path in self._pending

    def require_shared_folder(self, path: PathLike) -> None:
        """Raises on every rank unless all of them see rank 0's folder `path`."""
        path, save_id = self._meet([os.fspath(path), new_save_id()], "checking the checkpoint folder")[0]

        def probe(team: Team) -> None:
            with ExitStack() as stack:
                claim_shared_folder(Attempt(team, f"Preparing {path}"), stack, Place.of(path), save_id)

        self.run(probe)

    def together(self, action: Callable[[], T], doing: str) -> T:
        """Runs `action` on each rank for as long as it takes. If it raises on one, it raises on all."""
        self._meet(None, doing)
        try:
            with progress.showing(doing):
                result = action()
        except Exception as error:
            failures = self.run(partial(Team.share, value=describe(error)))
            if all(failure == describe(error) for failure in failures):
                raise
            raise_first_failure(failures, error, doing)
            raise
        raise_first_failure(self.run(lambda team: team.share(None)), None, doing)
        return result

    def run(self, action: Callable[[Team], T]) -> T:
        """Runs `action` after what is queued. The ranks must have met."""
        outcome: Future[T] = Future()

        def job() -> None:
            try:
                assert self._team is not None
                outcome.set_result(action(self._team))
            except BaseException as error:
                outcome.set_exception(error)

        self._enqueue(job)
        self.wait()
        return outcome.result()

    def _meet(self, value: Any, label: str) -> list[Any]:
        pruned = sorted(self._pruned)
        offers = self._world.exchange([value, self._failure is not None, pruned], label)
        self._pruned.difference_update(pruned)
        if self._team is None:
            self._team = Team(self._world.new_host_group())
        if any(failed for _, failed, _ in offers):
            self.wait()
            self._failure = self._failure or CheckpointError("Another rank could not save or remove a checkpoint.")
            self._raise_failure()
        if self._world.rank and offers[0][2]:
            self._enqueue(partial(self._remove_own_copies, [Place.of(path) for path in offers[0][2]]))
        return [value for value, _, _ in offers]

    def take_failure(self) -> BaseException | None:
        """Not collective. Returns, once, the error that a background job ended with."""
        failure, self._failure = self._failure, None
        return failure

    def _raise_failure(self) -> None:
        if failure := self.take_failure():
            raise failure

    def _enqueue(self, job: Callable[[], None]) -> None:
        previous = self._last_job

        def after_previous() -> None:
            if previous is not None:
                previous.join()
            try:
                job()
            except BaseException as error:
                self._failure = self._failure or error

        self._last_job = threading.Thread(target=after_previous, name="checkpoint", daemon=True)
        self._last_job.start()

    def _hold(self, packed: Packed, background: bool) -> Mapping[int, Tensor] | Snapshot:
        """Makes sure that what is written is the state as it is now. Returns this rank's bytes by shard id."""
        shards = {each: as_bytes(each.read()) for each in packed.storages if isinstance(each, Shard)}
        # The thread reads on a stream that knows nothing of what this one has queued.
        self._world.device.synchronize(self._world.device.record())
        if not background:
            return {shard.id: data for shard, data in shards.items()}
        if self._world.rank == 0:
            packed.storages = [s.to(HOST, copy=True) if isinstance(s, Tensor) else s for s in packed.storages]
        if (snapshot := self._snapshot()) is None:
            self.wait()  # an earlier save may still be reading the buffers
            snapshot = Snapshot(self._snapshot_buffers)
        snapshot.add(shards)
        self._snapshot = weakref.ref(snapshot)
        return snapshot

    def _finish_snapshot(self) -> None:
        if snapshot := self._snapshot():
            with profiled("wait for checkpoint copy"):
                snapshot.wait()
            self._snapshot = lambda: None

    def _write(self, packed: Packed, shards: Mapping[int, Tensor] | Snapshot, target: Place, layout: str) -> None:
        team = self._team
        assert team is not None
        attempt = Attempt(team, f"Saving {target}")
        sizes = [
            (each.numel * each.dtype.itemsize, each.dtype.itemsize) if isinstance(each, Shard) else (each.nbytes, 0)
            for each in packed.storages
        ]
        ids = [each.id if isinstance(each, Shard) else None for each in packed.storages]
        fields, ids = team.broadcast((vars(Plan(sizes)), ids))

        def own_shares() -> dict[int, Tensor | Storage]:
            whole = enumerate(packed.storages) if team.rank == 0 else ()
            shares = {key: each for key, each in whole if not isinstance(each, Shard)}
            try:
                return shares | {key: shards[shard_id] for key, shard_id in enumerate(ids) if shard_id is not None}
            except KeyError:
                raise CheckpointError(
                    "rank 0's checkpoint holds a parameter that this rank's lacks. Let on_save_checkpoint add and "
                    "drop the same parameters on every rank."
                ) from None

        contents = Contents(packed.pickle, attempt.do(own_shares) or {})
        attempt.settle()
        self._is_writer = (FileSave if layout == "file" else ShardedSave)(team, Plan(**fields), contents, target).run()

    def _remove(self, target: Place, path: str) -> None:
        # What a failed save was to supersede is still the newest checkpoint.
        if self._failure is None:
            staging.remove(target)
            self._pruned.add(path)

    def _remove_own_copies(self, targets: list[Place]) -> None:
        if self._is_writer:
            for target in targets:
                staging.remove(target)
