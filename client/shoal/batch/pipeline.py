"""Runs many rows at once, and writes their outputs in order, in bounded memory."""

import asyncio
import sys
from collections.abc import Callable, Iterator

from shoal.batch.endpoint import Endpoint, message_of
from shoal.batch.output import Output
from shoal.batch.rows import Json, Row, encode

# Outputs that wait for a slow row before them. Past this, no new row starts.
MAX_WAITING_BYTES = 32 << 20
# What a dict spends on an entry.
_ENTRY_BYTES = 100


class Pipeline:
    def __init__(self, endpoint: Endpoint, output: Output, on_row: Callable[[], object]) -> None:
        self.num_input_tokens = self.num_output_tokens = 0
        self._endpoint, self._output, self._on_row = endpoint, output, on_row
        self._waiting: dict[int, bytes] = {}
        self._waiting_bytes = 0
        self._written = asyncio.Event()

    async def run(self, rows: Iterator[Row], concurrency: int) -> None:
        numbered = enumerate(rows, self._output.num_rows)
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(concurrency):
                    workers.create_task(self._work(numbered))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _work(self, numbered: Iterator[tuple[int, Row]]) -> None:
        for place, row in numbered:
            self._store(place, await self._answer(row))
            while self._waiting_bytes > MAX_WAITING_BYTES:
                self._written.clear()
                await self._written.wait()

    async def _answer(self, row: Row) -> Json:
        try:
            path, body = row.request()
        except ValueError as error:
            # A long run of bad rows would otherwise hold up the loop, and Ctrl-C with it.
            await asyncio.sleep(0)
            return row.failed(str(error))
        status, reply = await self._endpoint.post(path, body)
        if status != 200:
            return row.failed(message_of(reply), status, reply)
        usage = reply["usage"]
        self.num_input_tokens += usage.get("prompt_tokens", usage.get("input_tokens", 0))
        self.num_output_tokens += usage.get("completion_tokens", usage.get("output_tokens", 0))
        return row.answered(reply)

    def _store(self, place: int, output: Json) -> None:
        self._waiting[place] = line = encode(output)
        self._waiting_bytes += _size(line)
        self._output.num_bad_rows += output.get("error") is not None
        self._on_row()
        ready: list[bytes] = []
        while self._output.num_rows + len(ready) in self._waiting:
            ready.append(self._waiting.pop(self._output.num_rows + len(ready)))
        if ready:
            self._output.append(ready)
            self._waiting_bytes -= sum(map(_size, ready))
            self._written.set()


def _size(line: bytes) -> int:
    return sys.getsizeof(line) + _ENTRY_BYTES
