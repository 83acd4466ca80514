"""The output file, and the record beside it of the job that it belongs to.

The record is whole on disk before the first row is written, and rows are only ever appended, in order. So whenever a
run ends, the file is the start of the finished one, with at most a part of a row after it.
"""

import fcntl
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, Self

import msgspec

from shoal.batch.identity import differences
from shoal.batch.rows import Row, encode
from shoal_proto.errors import ShoalError

VERSION = 1


class Record(msgspec.Struct):
    version: int
    # The version of the server that gave the first rows.
    shoal: str = ""
    job: dict[str, Any] = {}
    server: dict[str, Any] = {}


class _Stored(msgspec.Struct):
    error: Any = None


class Output:
    def __init__(self, path: Path, job: dict[str, Any]) -> None:
        if path.exists() and not path.is_file():
            raise ShoalError(f"{path} is not a regular file, which resuming needs.")
        self.num_rows = self.num_bad_rows = 0
        self._path, self._job = path, job
        self._record_path = path.with_name(f"{path.name}.job")
        self._record: Record | None = None
        self._whole_bytes = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())

    def resume(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Claims the file, and gives the rows that it does not answer yet. It changes nothing."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShoalError(f"Another run is writing {self._path}.") from None
        if self._file.seek(0, os.SEEK_END):
            self._record = self._read_record()
            self._check(self._record.job, self._job)
        self._file.seek(0)
        for line in self._file:
            row = next(rows, None)
            if not row or not _starts_as(line, row):
                raise self._changed()
            if not line.endswith(b"\n"):
                return chain([row], rows)
            self._count(line)
        return rows

    def check_server(self, server: dict[str, Any]) -> None:
        if self._record:
            self._check(self._record.server, {name: server.get(name) for name in self._record.server})

    def begin(self, server: dict[str, Any], shoal: str) -> Record:
        """Readies the file for more rows, from a server that has passed `check_server`."""
        if not self._record:
            self._record = Record(VERSION, shoal, self._job, server)
            # No row is there yet, so a run that ends in this write leaves nothing that the next will read.
            with self._record_path.open("wb") as file:
                file.write(msgspec.json.format(msgspec.json.encode(self._record)) + b"\n")
                file.flush()
                os.fsync(file.fileno())
        self._file.truncate(self._whole_bytes)
        return self._record

    def append(self, lines: list[bytes]) -> None:
        self._file.writelines(lines)
        self._file.flush()
        self.num_rows += len(lines)

    def _count(self, line: bytes) -> None:
        try:
            self.num_bad_rows += msgspec.json.decode(line, type=_Stored).error is not None
        except ValueError:
            raise self._changed() from None
        self.num_rows += 1
        self._whole_bytes += len(line)

    def _changed(self) -> ShoalError:
        return self._refusal(f"has been changed: its line {self.num_rows + 1} is not what this job wrote")

    def _read_record(self) -> Record:
        try:
            record = msgspec.json.decode(self._record_path.read_bytes(), type=Record)
        except (FileNotFoundError, msgspec.DecodeError):
            raise self._refusal(f"exists, and no readable {self._record_path.name} says what it answers") from None
        if record.version > VERSION:
            raise self._refusal(f"is in version {record.version} of the format, which needs a newer shoal")
        return record

    def _check(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        if found := differences(before, now):
            raise self._refusal(f"comes from other input or settings: {'; '.join(found)}")

    def _refusal(self, cause: str) -> ShoalError:
        return ShoalError(f"{self._path} {cause}. It is left as it is. Choose another --output, or delete it.")


def _starts_as(line: bytes, row: Row) -> bool:
    """Whether a line, or as much as there is of it, has the ids of this row's output."""
    start = encode(row.ids).removesuffix(b"}\n") + b","
    return start.startswith(line[: len(start)])
