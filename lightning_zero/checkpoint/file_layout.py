"""Writes the "file" layout: one ordinary checkpoint on each disk, which no rank ever holds whole."""

import ctypes
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from zlib import crc32

from torch import Tensor

from lightning_zero.checkpoint import staging
from lightning_zero.checkpoint.archive import Record, ending, lay_out
from lightning_zero.checkpoint.checksums import combined_crc
from lightning_zero.checkpoint.places import Place
from lightning_zero.checkpoint.plan import Contents, Piece, Plan, in_parallel
from lightning_zero.checkpoint.storages import BLOCK, new_bytes, view_bytes
from lightning_zero.checkpoint.team import Attempt, Team

Write = Callable[[memoryview | bytes, int], object]


def kernel_id() -> str:
    """Hosts that share a network disk cache it by the page, so only ranks under one kernel may write to one file."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def write_at(descriptor: int, data: memoryview | bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(descriptor, rest, offset)
        rest, offset = rest[count:], offset + count
    if len(data) >= BLOCK // 4:
        # This starts the disk on the new data, which leaves little for the final fsync. It also frees the cached
        # pages of what is on the disk already, so a few pages serve the whole file.
        os.posix_fadvise(descriptor, 0, offset, os.POSIX_FADV_DONTNEED)


def _reserve(descriptor: int, size: int) -> None:
    """Shortens the writes, for which ranks take turns. Where it is not supported, `posix_fallocate` would write."""
    ctypes.CDLL(None).fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


class FileSave:
    """One rank's part in one save. A rank writes its pieces in place where it can, and else sends them."""

    def __init__(self, team: Team, plan: Plan, contents: Contents, target: Place) -> None:
        self.team, self.plan, self.contents, self.target = team, plan, contents, target
        self.attempt = Attempt(team, f"Saving {target}")
        self.pieces = plan.pieces(team.size)
        self.records = lay_out((f"data/{key}", nbytes) for key, (nbytes, _) in enumerate(plan.sizes))

    def run(self) -> bool:
        """Returns whether this rank was a writer."""
        if not self.target.is_local:
            self._upload()
            return self.team.rank == 0
        with ExitStack() as stack:
            return self._write_locally(stack)

    def _write_locally(self, stack: ExitStack) -> bool:
        attempt, folder, save_id, rank = self.attempt, self.target.parent, self.plan.save_id, self.team.rank
        attempt.do(stack.enter_context, staging.claim(folder, save_id, rank))
        attempt.do(staging.check_replaceable, self.target)
        attempt.settle()
        writers, in_place = self._find_writers()
        if rank in writers:
            attempt.do(staging.sweep, folder, save_id)
        staged = staging.temporary(folder, save_id, in_place[rank] or 0)
        descriptor = attempt.do(os.open, staged.path, os.O_WRONLY) if in_place[rank] is not None else None
        if descriptor is not None:
            stack.callback(os.close, descriptor)
            if rank in writers and self.records:
                _reserve(descriptor, self.records[-1].end)

        def write(data: memoryview | bytes, offset: int) -> None:
            assert descriptor is not None
            write_at(descriptor, data, offset)

        own = attempt.do(self._checksum_own_pieces, None if in_place[rank] is None else write) or []
        for piece in self.pieces:
            for writer in writers:
                if in_place[piece.rank] != writer and (data := self._pass_on(piece, writer)) is not None:
                    attempt.do(write, view_bytes(data), self._offset(piece))
        attempt.settle()
        crcs = {writer: self.team.gather(own, to=writer) for writer in writers}
        if rank in writers:
            attempt.do(self._write_framing, write, crcs[rank])
            attempt.do(os.fsync, descriptor)
        attempt.settle()
        if rank in writers:
            attempt.do(staging.replace, staged, self.target)
        attempt.do(stack.close)
        attempt.settle()
        return rank in writers

    def _find_writers(self) -> tuple[list[int], list[int | None]]:
        """Returns the writers, and for each rank the one whose file it can fill directly."""
        seen = self.attempt.do(staging.claimants, self.target.parent, self.plan.save_id) or [self.team.rank]
        disks, kernels = zip(*self.team.share((seen[0], self.attempt.do(kernel_id))), strict=True)
        in_place = [first if kernels[first] == kernel else None for first, kernel in zip(disks, kernels, strict=True)]
        writers = sorted(set(disks))
        for writer in writers:
            in_place[writer] = writer
        return writers, in_place

    def _offset(self, piece: Piece) -> int:
        return self.records[piece.key].offset + piece.start

    def _checksum_own_pieces(self, write: Write | None) -> list[int]:
        def one(piece: Piece) -> int:
            data = view_bytes(self.contents.read(piece))
            crc = crc32(data)
            if write is not None:
                write(data, self._offset(piece))
            return crc

        return list(in_parallel(one, (piece for piece in self.pieces if piece.rank == self.team.rank)))

    def _pass_on(self, piece: Piece, writer: int) -> Tensor | None:
        """Returns the piece on `writer`. All ranks take the pieces in one order, so none waits in a circle."""
        if self.team.rank != piece.rank:
            return self.team.receive(self.contents.buffer(piece), piece.rank) if self.team.rank == writer else None
        data = self.attempt.do(self.contents.read, piece)
        if data is None:
            data = new_bytes(piece.size)  # the save has failed, but the writer is waiting
        if piece.rank == writer:
            return data
        self.team.send(data, writer)
        return None

    def _frames(self, crcs: list[list[int]]) -> tuple[list[tuple[Record, int]], bytes]:
        manifest = self.plan.manifest("file", self.pieces, crcs)
        whole = (combined_crc((piece.size, piece.crc) for piece in pieces) for pieces in manifest.storages)
        written = list(zip(self.records, whole, strict=True))
        return written, ending(written, manifest.records(self.contents.pickle))

    def _write_framing(self, write: Write, crcs: list[list[int]]) -> None:
        written, tail = self._frames(crcs)
        position, frame = 0, b""
        for record, crc in written:
            write(frame + record.header(), position)
            position, frame = record.offset + record.size, record.descriptor(crc)
        write(frame + tail, position)

    def _upload(self) -> None:
        """An object store takes a file in order, so rank 0 streams it."""
        attempt, is_writer = self.attempt, self.team.rank == 0
        own = attempt.do(self._checksum_own_pieces, None) or []
        if is_writer:
            attempt.do(self._check_object)
        attempt.settle()
        crcs = self.team.gather(own, to=0)
        with ExitStack() as stack:
            if is_writer:
                self._stream(stack, crcs)
            else:
                for piece in self.pieces:
                    self._pass_on(piece, 0)
            attempt.settle()
            attempt.do(stack.close)
            attempt.settle()

    def _check_object(self) -> None:
        self.target.fs.makedirs(self.target.parent.path, exist_ok=True)
        staging.sweep(self.target.parent, self.plan.save_id)
        if self.target.children():
            raise IsADirectoryError("a folder is there, which an object store cannot swap for a file. Use a new name.")

    def _stream(self, stack: ExitStack, crcs: list[list[int]]) -> None:
        upload = self.attempt.do(stack.enter_context, self.target.create())

        def append(data: memoryview | bytes) -> None:
            if upload is not None:
                self.attempt.do(upload.write, data)

        (written, tail), pieces = self._frames(crcs), iter(self.pieces)
        for record, crc in written:
            append(record.header())
            left = record.size
            while left:
                data = self._pass_on(next(pieces), 0)
                assert data is not None
                append(view_bytes(data))
                left -= len(data)
            append(record.descriptor(crc))
        append(tail)
