"""Reads the input file: once to check and identify it, and once more for its rows."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from shoal_proto.errors import ShoalError

# Twice the server's default limit for a request. The rest of a longer line is never held.
MAX_LINE_CHARS = 64 << 20
# Twice the server's limit. The parser's own limit depends on the free stack, so it could differ when a run resumes.
MAX_DEPTH = 256
_DEPTH_ERROR = f"The row's JSON must be nested at most {MAX_DEPTH} deep."
_NOT_A_NUMBER = re.compile(r'": ?(NaN|-?Infinity)')


class Line(NamedTuple):
    # Both count from 1. Blank lines are not rows.
    row_number: int
    line_number: int
    text: str

    def fields(self) -> dict[str, Any]:
        """Raises a ValueError that says what is wrong."""
        if len(self.text) > MAX_LINE_CHARS:
            raise ValueError(f"The row has more than {MAX_LINE_CHARS:,} characters.")
        try:
            fields = msgspec.json.decode(self.text, type=dict[str, Any])
        except RecursionError:
            raise ValueError(_DEPTH_ERROR) from None
        except msgspec.DecodeError as error:
            hint = " JSON has no NaN or Infinity: write null." if _NOT_A_NUMBER.search(self.text) else ""
            raise ValueError(f"The row is not a JSON object: {error}.{hint}") from None
        if self.text.count("[") + self.text.count("{") > MAX_DEPTH and _exceeds_max_depth(fields):
            raise ValueError(_DEPTH_ERROR)
        return fields


def _exceeds_max_depth(fields: dict[str, Any]) -> bool:
    containers: list[Any] = [fields]
    for _ in range(MAX_DEPTH):
        values = (value for each in containers for value in (each.values() if isinstance(each, dict) else each))
        containers = [value for value in values if isinstance(value, dict | list)]
    return bool(containers)


class Source:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            reason = "is not a regular file, which resuming needs" if path.exists() else "does not exist"
            raise ShoalError(f"{path} {reason}.")
        self._path = path
        # Bytes that are not UTF-8 are let through, so that the survey can name their line.
        self._file = path.open(encoding="utf-8", errors="surrogateescape")
        self._stamp = self._read_stamp()
        self.num_rows = 0
        # Of the rows alone, so that it is the same however the file is saved.
        self.sha256 = ""
        self.first_object: dict[str, Any] = {}

    def __enter__(self) -> Self:
        try:
            self._survey()
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def lines(self) -> Iterator[Line]:
        """The rows that were surveyed. Nothing that is read after a change to the file gets through."""
        for line in self._read():
            self._check_unchanged()
            yield line
        self._check_unchanged()

    def _survey(self) -> None:
        digest, first, last, has_object = hashlib.sha256(), "", "", False
        for line in self._read():
            digest.update(self._encoded(line) + b"\n")
            self.num_rows, first, last = line.row_number, first or line.text, line.text
            if not has_object:
                with suppress(ValueError):
                    self.first_object, has_object = line.fields(), True
        self.sha256 = digest.hexdigest()
        if not first:
            raise ShoalError(f"{self._path} has no rows.")
        if first.startswith("[") and (last.endswith("]") or len(first) > MAX_LINE_CHARS):
            raise self._not_json_lines(f"it holds a JSON array. `jq -c '.[]' {self._path}` converts it")
        if first == "{":
            raise self._not_json_lines(f"its objects are spread over lines. `jq -c . {self._path}` converts it")
        if not has_object:
            raise self._not_json_lines('no line is a JSON object, such as {"prompt": "The tide"}')

    def _read(self) -> Iterator[Line]:
        self._file.seek(0)
        row_number = line_number = 0
        while text := self._file.readline(MAX_LINE_CHARS + 2):
            line_number += 1
            rest = text
            while len(rest) > MAX_LINE_CHARS and not rest.endswith("\n"):
                rest = self._file.readline(MAX_LINE_CHARS + 2)
            # Files that were joined have a byte order mark wherever one of them began.
            if text := text.removeprefix("\ufeff").strip():
                row_number += 1
                yield Line(row_number, line_number, text)

    def _encoded(self, line: Line) -> bytes:
        with suppress(UnicodeEncodeError):
            if "\0" not in line.text:
                return line.text.encode()
        cause = "it is UTF-16, compressed or binary" if "\0" in line.text else "it is in another encoding, or binary"
        raise ShoalError(
            f"{self._path} is not UTF-8 text: line {line.line_number} shows that {cause}. Save it as UTF-8."
        )

    def _not_json_lines(self, cause: str) -> ShoalError:
        return ShoalError(f"{self._path} is not JSON Lines, which has one JSON object on each line: {cause}.")

    def _check_unchanged(self) -> None:
        if self._read_stamp() != self._stamp:
            raise ShoalError(f"{self._path} changed while it was being read.")

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns
