"""Temporary files beside a checkpoint: making them, committing them, and clearing what a killed save left."""

import ctypes
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning_zero.checkpoint.archive import Archive
from lightning_zero.checkpoint.errors import CheckpointError, parsing
from lightning_zero.checkpoint.manifest import INDEX, MANIFEST, PART, SAVE_ID, Manifest, new_save_id
from lightning_zero.checkpoint.places import OpenFile, Place
from lightning_zero.checkpoint.reader import format_of

# Lightning takes any `last*.ckpt` for a checkpoint, so a temporary name has nothing of its target's.
_TEMPORARY = re.compile(rf"\.tmp-({SAVE_ID})-(\w+)")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def temporary(folder: Place, save_id: str, label: int | str) -> Place:
    return folder / f".tmp-{save_id}-{label}"


@contextmanager
def claim(folder: Place, save_id: str, rank: int) -> Iterator[Place]:
    """An empty file that shows a save under way. It is locked, so another job can tell it from a dead one's."""
    marker = temporary(folder, save_id, rank)
    try:
        if marker.is_local:
            os.makedirs(folder.path, exist_ok=True)
            with open(marker.path, "xb") as file:
                _lock(file.fileno())
                yield marker
        else:
            folder.fs.makedirs(folder.path, exist_ok=True)
            marker.fs.pipe_file(marker.path, b"")
            yield marker
    finally:
        with suppress(NotADirectoryError):
            marker.delete()


def _lock(descriptor: int) -> bool:
    """False only if someone else holds the lock: some cluster file systems have no locks at all."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def claimants(folder: Place, save_id: str) -> list[int]:
    """The ranks whose claims this rank can see, which are those that share its disk."""
    matches = (_TEMPORARY.fullmatch(child.name) for child in folder.children())
    return sorted(int(match[2]) for match in matches if match and match[1] == save_id and match[2].isdigit())


def _is_held(place: Place) -> bool:
    if not place.is_local or not place.is_file():
        return False
    with suppress(FileNotFoundError), open(place.path, "r+b") as file:
        return not _lock(file.fileno())
    return False


def sweep(folder: Place, save_id: str) -> None:
    """Removes what dead saves left in `folder`."""
    found = [(match[1], child) for child in folder.children() if (match := _TEMPORARY.fullmatch(child.name))]
    running = {save_id} | {owner for owner, place in found if owner != save_id and _is_held(place)}
    leftovers = [place for owner, place in found if owner not in running]
    if leftovers:
        for child in folder.children():
            if not child.is_link and not _TEMPORARY.fullmatch(child.name):
                with suppress(CheckpointError):  # a damaged index no longer says which parts it needs
                    drop_unused_parts(child, spare=running)
    for place in leftovers:
        destroy(place)


def drop_unused_parts(folder: Place, spare: set[str]) -> None:
    parts = [(match[1], child) for child in folder.children() if (match := PART.fullmatch(child.name))]
    index = folder / INDEX
    if parts and index.is_file():
        with parsing(str(index)):
            spare = spare | {Manifest.parse(Archive(OpenFile(index)).read(MANIFEST), str(index)).save_id}
    elif folder.is_local:
        return  # no local save leaves parts without an index, so these are somebody's
    for owner, part in parts:
        if owner not in spare:
            part.delete()


def destroy(place: Place) -> None:
    if place.is_link or not place.is_folder():
        place.delete()
    elif place.is_local:
        shutil.rmtree(place.path)
    else:
        for path in place.fs.find(place.path):
            Place(place.fs, path).delete()


def remove(target: Place) -> None:
    """Removes a checkpoint so that, at any moment, it is either whole or gone."""
    if target.is_link or not target.is_folder():
        target.delete()
        return
    save_id = new_save_id()
    with claim(target.parent, save_id, 0):
        if target.is_local:
            doomed = temporary(target.parent, save_id, "removed")
            os.rename(target.path, doomed.path)
            destroy(doomed)
        else:
            (target / INDEX).delete()
            destroy(target)


def check_replaceable(target: Place) -> None:
    if target.is_link or format_of(target):
        return
    if any(not PART.fullmatch(child.name) for child in target.children()):
        raise CheckpointError(f"{target} is a folder that is not a checkpoint. Save to a path inside it or beside it.")


def sync_folder(folder: Place) -> None:
    descriptor = os.open(folder.path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(staged: Place, target: Place) -> None:
    """Puts a local file or folder at `target` in one step. A link there is replaced, not followed."""
    if target.is_link and staged.is_folder():
        target.delete()  # what it pointed to is still there, and "last" finds that
    if not target.is_link and (target.is_folder() or (staged.is_folder() and target.is_file())):
        _exchange(staged, target)
        destroy(staged)
    else:
        os.replace(staged.path, target.path)
    sync_folder(target.parent)


def _exchange(staged: Place, target: Place) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, os.fsencode(staged.path), _AT_FDCWD, os.fsencode(target.path), _RENAME_EXCHANGE):
        raise CheckpointError(
            f"{target} has another layout, and its file system cannot swap the two in one step "
            f"({os.strerror(ctypes.get_errno())}). Move it away, or save under another name."
        )
