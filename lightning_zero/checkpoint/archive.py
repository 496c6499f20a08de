"""The zip container that `torch.load` reads, laid out before its contents exist so that ranks can fill it at once."""

import struct
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from zlib import crc32

from lightning_zero.checkpoint.errors import CheckpointError
from lightning_zero.checkpoint.places import OpenFile

MAGIC = b"PK\x03\x04"
_ROOT = "archive/"
_ALIGNMENT = 64  # what `torch.load(mmap=True)` expects of tensor data
_ZIP64, _SIZES_FOLLOW_DATA, _JANUARY_1980, _SEE_ZIP64 = 45, 8, 0x21, 0xFFFFFFFF
_HEADER = struct.Struct("<4s5H3I2H")
_DESCRIPTOR = struct.Struct("<4sI2Q")
_ENTRY = struct.Struct("<4s6H3I5H2I")


@dataclass(frozen=True)
class Record:
    """A named, uncompressed file in the archive, whose data begins at `offset`."""

    name: str
    start: int
    offset: int
    size: int

    @classmethod
    def at(cls, start: int, name: str, size: int) -> "Record":
        return cls(name, start, start + len(_header(name, start)), size)

    @property
    def end(self) -> int:
        return self.offset + self.size + _DESCRIPTOR.size

    def header(self) -> bytes:
        return _header(self.name, self.start)

    def descriptor(self, crc: int) -> bytes:
        return _DESCRIPTOR.pack(b"PK\x07\x08", crc, self.size, self.size)

    def entry(self, crc: int) -> bytes:
        name, extra = (_ROOT + self.name).encode(), struct.pack("<2H3Q", 1, 24, self.size, self.size, self.start)
        kind = _ZIP64, _ZIP64, _SIZES_FOLLOW_DATA, 0, 0, _JANUARY_1980
        lengths = _SEE_ZIP64, _SEE_ZIP64, len(name), len(extra)
        return _ENTRY.pack(b"PK\x01\x02", *kind, crc, *lengths, 0, 0, 0, 0, _SEE_ZIP64) + name + extra


def _header(name: str, start: int) -> bytes:
    path, extra = (_ROOT + name).encode(), struct.pack("<2H2Q", 1, 16, 0, 0)
    padding = -(start + _HEADER.size + len(path) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + bytes(padding)
    kind = _ZIP64, _SIZES_FOLLOW_DATA, 0, 0, _JANUARY_1980
    return _HEADER.pack(MAGIC, *kind, 0, _SEE_ZIP64, _SEE_ZIP64, len(path), len(extra)) + path + extra


def lay_out(sizes: Iterable[tuple[str, int]]) -> list[Record]:
    records: list[Record] = []
    for name, size in sizes:
        records.append(Record.at(records[-1].end if records else 0, name, size))
    return records


def _directory(records: list[tuple[Record, int]]) -> bytes:
    entries, start, count = b"".join(record.entry(crc) for record, crc in records), records[-1][0].end, len(records)
    return (
        entries
        + struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, _ZIP64, _ZIP64, 0, 0, count, count, len(entries), start)
        + struct.pack("<4sIQI", b"PK\x06\x07", 0, start + len(entries), 1)
        + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
    )


def ending(written: list[tuple[Record, int]], contents: dict[str, bytes]) -> bytes:
    """What follows the `written` (record, CRC) pairs: the small records in `contents`, then the directory."""
    records, parts = list(written), []
    for name, data in contents.items():
        record, crc = Record.at(records[-1][0].end if records else 0, name, len(data)), crc32(data)
        records.append((record, crc))
        parts += [record.header(), data, record.descriptor(crc)]
    return b"".join([*parts, _directory(records)])


class _Stream:
    """The little of a file object that `zipfile` needs."""

    def __init__(self, file: OpenFile) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._file.size - self._position
        data = self._file.read(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data


class Archive:
    """The directory of a zip that `torch.save` or this module wrote."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file
        try:
            entries = zipfile.ZipFile(_Stream(file)).infolist()  # type: ignore[call-overload]
        except zipfile.BadZipFile as error:
            raise CheckpointError(f"{file.place} is truncated or damaged: its zip directory is unreadable.") from error
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise CheckpointError(f"{file.place} is damaged, or is a compressed zip that torch.save did not write.")
        self.records: dict[str, tuple[Record, int]] = {}
        end = 0
        for entry, header in zip(
            entries, file.read_many([(e.header_offset, _HEADER.size) for e in entries]), strict=True
        ):
            magic, *_, name_length, extra_length = _HEADER.unpack(header)
            offset = entry.header_offset + _HEADER.size + name_length + extra_length
            # Records that overlapped could make a small file demand any amount of memory.
            if magic != MAGIC or entry.header_offset < end or offset + entry.file_size > file.size:
                raise CheckpointError(f"{file.place} is damaged: its record {entry.filename!r} is out of place.")
            name, end = entry.filename.partition("/")[2], offset + entry.file_size
            self.records[name] = Record(name, entry.header_offset, offset, entry.file_size), entry.CRC

    def crc(self, name: str) -> int | None:
        # torch writes 0 after `set_crc32_options(False)`.
        return self.records[name][1] or None

    def read(self, name: str) -> bytes:
        if name not in self.records:
            raise CheckpointError(f"{self.file.place} is damaged or is not a checkpoint: it has no {name!r} record.")
        record, _ = self.records[name]
        data = self.file.read(record.offset, record.size)
        if self.crc(name) not in (None, crc32(data)):
            raise CheckpointError(f"{self.file.place} is damaged: its record {name!r} fails its checksum.")
        return data

    def looks_like_ours(self) -> bool:
        """Whether this module wrote the first header, in which case a missing manifest means damage."""
        first = [record for record, _ in self.records.values() if record.start == 0]
        return any(self.file.read(0, record.offset) == record.header() for record in first)

    def check_framing(self) -> None:
        """Compares every byte outside the records' data with what this module writes."""
        records = list(self.records.values())
        expected, position, frame = [], 0, b""
        for record, crc in records:
            expected.append((position, frame + record.header()))
            position, frame = record.offset + record.size, record.descriptor(crc)
        expected.append((position, frame + _directory(records)))
        found = self.file.read_many([(offset, len(data)) for offset, data in expected])
        if found != [data for _, data in expected] or position + len(found[-1]) != self.file.size:
            raise CheckpointError(f"{self.file.place} is damaged: its zip headers are not as they were written.")
