"""Paths on a local disk or behind fsspec, and reading ranges of the files there."""

import os
import posixpath
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_zero.checkpoint.errors import CheckpointError

PathLike = str | os.PathLike[str]
_LARGEST_PAGE = 2**21


@dataclass(frozen=True)
class Place:
    """A path and the file system that it lies on. A local path is absolute, with its links unresolved."""

    fs: Any
    path: str

    @classmethod
    def of(cls, path: PathLike) -> "Place":
        return cls(*url_to_fs(os.fspath(path)))

    def __str__(self) -> str:
        return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

    def __truediv__(self, name: str) -> "Place":
        return Place(self.fs, posixpath.join(self.path, name))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Place":
        return Place(self.fs, posixpath.dirname(self.path))

    def resolved(self) -> "Place":
        return Place(self.fs, os.path.realpath(self.path)) if self.is_local else self

    def _uncached(self) -> Any:
        # Object stores remember listings, and other ranks change what they list.
        self.fs.invalidate_cache()
        return self.fs

    def is_file(self) -> bool:
        return bool(self._uncached().isfile(self.path))

    def is_folder(self) -> bool:
        return bool(self._uncached().isdir(self.path))

    def size(self) -> int:
        return int(self._uncached().size(self.path))

    def modified(self) -> float:
        return float(self._uncached().modified(self.path).timestamp())

    def children(self) -> list["Place"]:
        """What this folder holds. It is empty if there is no such folder."""
        try:
            paths = os.listdir(self.path) if self.is_local else self._uncached().ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [self / posixpath.basename(path) for path in sorted(paths) if path.rstrip("/") != self.path]

    def delete(self) -> None:
        """Removes a file or a link, if it is there. Unlike `fs.rm`, it takes no brackets for a pattern."""
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """Writes a file from start to end. An object store shows it only if the block ends without an error."""
        if self.is_local:
            with open(self.path, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            return
        upload = self.fs.open(self.path, "wb", autocommit=False)
        try:
            yield upload
            upload.close()
        except BaseException:
            upload.discard()
            raise
        upload.commit()


class OpenFile:
    """Reads ranges of a file from any thread. A local one stays readable after it is replaced or pruned."""

    def __init__(self, place: Place) -> None:
        self.place = place
        if place.is_local:
            self._descriptor = os.open(place.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self.size = os.fstat(self._descriptor).st_size
        else:
            self.size = place.size()

    def fill(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            if self.place.is_local:
                count = os.preadv(self._descriptor, [buffer], offset)
            else:
                data = self.place.fs.cat_file(self.place.path, start=offset, end=offset + len(buffer))
                count = len(data)
                buffer[:count] = data
            if not count:
                raise CheckpointError(f"{self.place} is truncated: it ends at byte {offset}.")
            buffer, offset = buffer[count:], offset + count

    def forget(self, offset: int, size: int) -> None:
        """Frees the cached pages of a range that was read, so that a few pages serve the whole file."""
        if self.place.is_local and size >= _LARGEST_PAGE:
            start = offset // _LARGEST_PAGE * _LARGEST_PAGE  # the page that the last range ended in
            os.posix_fadvise(self._descriptor, start, offset + size - start, os.POSIX_FADV_DONTNEED)

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= self.size:
            raise CheckpointError(f"{self.place} is truncated or damaged: it lacks bytes {offset} to {offset + size}.")
        buffer = bytearray(size)
        self.fill(memoryview(buffer), offset)
        return bytes(buffer)

    def read_many(self, ranges: list[tuple[int, int]]) -> list[bytes]:
        """Reads (offset, size) pairs. An object store gets the requests all at once."""
        if self.place.is_local:
            return [self.read(*each) for each in ranges]
        starts, ends = [offset for offset, _ in ranges], [offset + size for offset, size in ranges]
        return list(self.place.fs.cat_ranges([self.place.path] * len(ranges), starts, ends, on_error="raise"))
