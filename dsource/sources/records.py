"""Random access to TFRecord files, with every checksum verified and every fault blamed on its file."""

import array
import contextlib
import errno
import gzip
import itertools
import os
import struct
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import google_crc32c
import numpy as np
from tqdm import tqdm

from dsource.errors import DsourceError

MAX_RECORD_BYTES = 2**28
# A record is its length, that length's checksum, its data, and the data's checksum.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_CHUNK = 2**20
_seeking = threading.Lock()


class RecordFiles:
    """The records of several files in a row. Memory holds only where each one is.

    Compressed files cannot be read out of order, so they are unpacked once into a temporary file.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = list(paths)
        self._unpacked: IO[bytes] | None = None
        self._compressed = [_decompressor(path) is not None for path in self.paths]
        offsets, lengths, counts = array.array("q"), array.array("q"), [0]
        for number, path in enumerate(tqdm(self.paths, "Indexing records", delay=1, leave=False, disable=None)):
            locate = self._unpack if self._compressed[number] else _locate
            for offset, length in locate(path):
                offsets.append(offset)
                lengths.append(length)
            counts.append(len(offsets))
        self._offsets, self._lengths, self.starts = np.array(offsets), np.array(lengths), np.array(counts)

    def __len__(self) -> int:
        return len(self._offsets)

    @property
    def total_bytes(self) -> int:
        return int(self._lengths.sum())

    def name(self, row: int) -> str:
        """Return the file, and the record's number in it from 0."""
        number = int(np.searchsorted(self.starts, row, "right")) - 1
        return f"{self.paths[number]} record {row - self.starts[number]}"

    def read(self, rows: np.ndarray) -> list[bytes]:
        files = np.searchsorted(self.starts, rows, "right") - 1
        offsets, lengths = self._offsets[rows].tolist(), self._lengths[rows].tolist()
        records = [b""] * len(rows)
        for number, places in itertools.groupby(np.argsort(files, kind="stable").tolist(), files.tolist().__getitem__):
            with self._plain_file(number) as file:
                for place in places:
                    length = lengths[place]
                    stored = _read_at(file, offsets[place], length + _FOOTER.size)
                    records[place] = stored[:length]
                    if stored[length:] != _FOOTER.pack(_checksum(records[place])):
                        raise DsourceError(
                            f"{self.name(rows[place])} is corrupt: its checksum is wrong. Write or copy the file again."
                        )
        return records

    def _plain_file(self, number: int) -> contextlib.AbstractContextManager[IO[bytes]]:
        if self._unpacked and self._compressed[number]:
            return contextlib.nullcontext(self._unpacked)
        return self.paths[number].open("rb", buffering=0)

    def _unpack(self, path: Path) -> Iterator[tuple[int, int]]:
        """Copy the file's records to the temporary file, and yield the offset and length of each one there."""
        if self._unpacked is None:
            self._unpacked = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._unpacked.close)
        try:
            with _open(path) as file:
                for number, length in _read_headers(file, path):
                    stored = file.read(length + _FOOTER.size)
                    if len(stored) < length + _FOOTER.size:
                        raise _truncated(path, number)
                    yield self._unpacked.tell(), length
                    self._unpacked.write(stored)
            self._unpacked.flush()
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DsourceError(f"{path} is truncated or corrupt ({error}). Write or copy the file again.") from None
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            raise DsourceError(f"No room to unpack {path}. Set TMPDIR to a larger disk, or unpack the files.") from None


def _read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    """Read from a file that other threads may be reading too."""
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), size, offset)
    with _seeking:  # Windows has no pread, and no forked process that would share the position.
        file.seek(offset)
        return file.read(size)


def starts_like_records(path: Path) -> bool:
    with contextlib.suppress(EOFError, gzip.BadGzipFile, zlib.error), _open(path) as file:
        return _is_header(file.read(_HEADER.size))
    return False


class _ZlibFile:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._stream = file, zlib.decompressobj()

    def read(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size and not self._stream.eof:
            packed = self._stream.unconsumed_tail or self._file.read(_CHUNK // 64)
            unpacked = self._stream.decompress(packed, size - len(data))
            if not packed and not unpacked and not self._stream.eof:
                raise EOFError("the compressed data ends early")
            data += unpacked
        return bytes(data)


_Readable = IO[bytes] | gzip.GzipFile | _ZlibFile


@contextlib.contextmanager
def _open(path: Path) -> Iterator[_Readable]:
    decompressor = _decompressor(path)
    with path.open("rb") as file:
        yield decompressor(file) if decompressor else file


def _decompressor(path: Path) -> Callable[[IO[bytes]], _Readable] | None:
    with path.open("rb") as file:
        start = file.read(_HEADER.size)
    if _is_header(start) or len(start) < 2:
        return None
    if start[:2] == b"\x1f\x8b":
        return gzip.open
    if start[0] == 0x78 and int.from_bytes(start[:2]) % 31 == 0:
        return _ZlibFile
    return None


def _locate(path: Path) -> Iterator[tuple[int, int]]:
    """Yield the offset and length of each record of a plain file."""
    size = path.stat().st_size
    with path.open("rb") as file:
        for number, length in _read_headers(file, path):
            end = file.seek(length + _FOOTER.size, os.SEEK_CUR)
            if end > size:
                raise _truncated(path, number)
            yield end - length - _FOOTER.size, length


def _read_headers(file: _Readable, path: Path) -> Iterator[tuple[int, int]]:
    """Yield each record's number and length. The caller moves the file past the record."""
    for number, header in enumerate(iter(lambda: file.read(_HEADER.size), b"")):
        if len(header) < _HEADER.size:
            raise _truncated(path, number)
        length, checksum = _HEADER.unpack(header)
        if checksum != _checksum(header[:8]):
            fault = "is corrupt" if number else "is corrupt, or this is no TFRecord file"
            raise DsourceError(f"{path} record {number} {fault}: its header's checksum is wrong. Write it again.")
        if length > MAX_RECORD_BYTES:
            raise DsourceError(
                f"{path} record {number} has {length:,} bytes, past the limit of {MAX_RECORD_BYTES:,} for one record. "
                "Write smaller examples."
            )
        yield number, length


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _checksum(header[:8])


def _truncated(path: Path, number: int) -> DsourceError:
    return DsourceError(f"{path} is truncated: it ends inside record {number}. Write or copy the file again.")
