"""How each format of panel is unpacked in registers. `packing.py` writes these layouts.

A panel is PANEL columns of a matrix, stored as one stream of steps. A step is two depths of every column.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from typing import Self

from llvmlite import ir
from numba.core import cgutils

from shoal_kernels.cpu import emit
from shoal_kernels.cpu.emit import BYTES, F32, I1, I8, I16, I32, I64, STORAGE, Builder, Value, constant_like, vector_of
from shoal_kernels.cpu.target import ARM, AVX512, LANES, PANEL, TILE_VECTORS
from shoal_kernels.cpu.tile import Plane, pairing_of, read_weights
from shoal_kernels.cpu.view import Operand

SPLIT = "split"
BITS = {"bfloat16": 16, "float16": 16, "float32": 32, SPLIT: 12, "int8": 8, "fp8": 8, "int4": 4, "table4": 4}
# An escape is `step << 16 | place << 8 | high byte`. A panel's list ends with a step that is never reached. Before all
# the lists comes a word for each panel: how far from that word its own list starts.
LAST_ESCAPE = 0x7FFF << 16


def step_bytes_of(format_name: str) -> int:
    return 2 * PANEL * BITS[format_name] // 8


@dataclass
class Format(ABC):
    """Emits the code that unpacks one panel. What a format does not have is a view of nothing."""

    builder: Builder
    name: str
    x_dtype: str
    zeros: Operand
    table: Operand
    escapes: Operand
    # A variable: the index of the first escape that has not been applied.
    next_escape: Value

    def __post_init__(self) -> None:
        self._zeros: list[Value] = []
        # A table is 64 bytes. It is read once, so that it stays in a register.
        if self.table:
            self._table = self._read(self.table.at(), 0, STORAGE[self.table.dtype], 64 // BYTES[self.table.dtype])

    def in_group(self, group: Value) -> Self:
        """The same, with that group's zero points."""
        other, columns = copy(self), range(0, PANEL if self.zeros else 0, LANES)
        address = self.zeros.at(self.builder.mul(group, I64(PANEL)))
        other._zeros = [self.builder.zext(self._read(address, at, I8), vector_of(I32)) for at in columns]
        return other

    @abstractmethod
    def planes(self, address: Value, step: Value) -> Iterator[Plane]: ...

    def _read(self, address: Value, offset: int, element: ir.Type, count: int = LANES) -> Value:
        return emit.read(self.builder, emit.advance(self.builder, address, offset), vector_of(element, count))


class Dense(Format):
    """[PANEL][2] of bfloat16, or [2][PANEL] of the other floats."""

    def planes(self, address: Value, step: Value) -> Iterator[Plane]:
        size = LANES * pairing_of(self.name) * BYTES[self.name]
        for first in range(0, step_bytes_of(self.name), TILE_VECTORS * size):
            places = (emit.advance(self.builder, address, first + vector * size) for vector in range(TILE_VECTORS))
            yield [read_weights(self.builder, place, self.name) for place in places]


class Split(Format):
    """bfloat16 in 12 bits, with no loss: 128 low bytes, then a nibble for each high byte, which `table` gives.

    A high byte holds the sign and most of the exponent. Nearly all of a matrix's are among 16; the rest are escapes.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first_escape = self.escapes.integer(0)

    def planes(self, address: Value, step: Value) -> Iterator[Plane]:
        builder = self.builder
        nibbles = self._read(address, 128, I8, 64)
        indices = builder.and_(nibbles, constant_like(nibbles, 15)), builder.lshr(nibbles, constant_like(nibbles, 4))
        highs = [emit.call(builder, "llvm.x86.avx512.pshuf.b.512", nibbles.type, self._table, i) for i in indices]
        plane = []
        for half, high in enumerate(self._patched(highs, step)):
            plane += _interleaved(builder, self._read(address, 64 * half, I8, 64), high)
        yield plane

    def _patched(self, highs: list[Value], step: Value) -> list[Value]:
        builder = self.builder
        cells = [cgutils.alloca_once_value(builder, high) for high in highs]
        check, patch, done = (builder.append_basic_block(name) for name in ("check", "patch", "patched"))
        builder.branch(check)
        builder.position_at_end(check)
        index = builder.load(self.next_escape)
        escape = self.escapes.integer(builder.add(self._first_escape, index))
        builder.cbranch(builder.icmp_signed("==", builder.lshr(escape, I64(16)), step), patch, done).set_weights(
            [1, 50]
        )
        builder.position_at_end(patch)
        place, high_byte = builder.trunc(builder.lshr(escape, I64(8)), I8), builder.trunc(escape, I8)
        for half, cell in enumerate(cells):
            bit = builder.shl(I64(1), builder.zext(builder.and_(place, I8(63)), I64))
            bit = builder.select(builder.icmp_unsigned("==", builder.lshr(place, I8(6)), I8(half)), bit, I64(0))
            chosen = builder.bitcast(bit, vector_of(I1, 64))
            builder.store(builder.select(chosen, emit.broadcast(builder, high_byte, 64), builder.load(cell)), cell)
        builder.store(builder.add(index, I64(1)), self.next_escape)
        builder.branch(check)
        builder.position_at_end(done)
        return [builder.load(cell) for cell in cells]


class Bytes(Format):
    """[2][PANEL] of int8, of uint8 with zero points, or of fp8. An fp8 comes out 256 times too small."""

    def planes(self, address: Value, step: Value) -> Iterator[Plane]:
        for first in (0, PANEL):
            yield [self._value(self._read(address, first + v * LANES, I8), v) for v in range(TILE_VECTORS)]

    def _value(self, codes: Value, vector: int) -> Value:
        builder = self.builder
        if self.name == "fp8":
            wide = builder.sext(codes, vector_of(I16))
            return emit.decode_fp8(builder, builder.shl(wide, constant_like(wide, 7)))
        if self._zeros:
            return builder.sitofp(builder.sub(builder.zext(codes, vector_of(I32)), self._zeros[vector]), vector_of(F32))
        return builder.sitofp(codes, vector_of(F32))


class Nibbles(Format):
    """[LANES][2][TILE_VECTORS] of 4 bits, so that one load and a shift give each vector's codes in their lanes."""

    def planes(self, address: Value, step: Value) -> Iterator[Plane]:
        if self.x_dtype == "bfloat16":
            yield [self._pairs(self._read(address, 0, I16, 2 * LANES), vector) for vector in range(TILE_VECTORS)]
            return
        if self.table.dtype == "uint8":
            yield self._pairs_by_bytes(address)
            return
        words = self.builder.zext(self._read(address, 0, ir.IntType(8 * TILE_VECTORS)), vector_of(I32))
        for first in (0, TILE_VECTORS):
            yield [self._floats(words, first + vector, vector) for vector in range(TILE_VECTORS)]

    def _pairs(self, words: Value, vector: int) -> Value:
        """Looks up by five bits, in a table of 32: the fifth is the sign after a zero point, and is otherwise moot."""
        builder = self.builder
        index = builder.lshr(words, constant_like(words, 4 * vector))
        if self._zeros:
            both = builder.mul(self._zeros[vector], constant_like(self._zeros[vector], 0x10001))
            index = builder.sub(builder.and_(index, constant_like(index, 15)), builder.bitcast(both, index.type))
        pairs = emit.call(builder, "llvm.x86.avx512.permvar.hi.512", index.type, self._table, index)
        return builder.bitcast(pairs, vector_of(I32))

    def _pairs_by_bytes(self, address: Value) -> Plane:
        """AVX2 can look up only bytes quickly. The table has the low bytes of bfloat16 values, then the high ones."""
        builder = self.builder
        twice = emit.shuffle(builder, self._read(address, 0, I64, 2), [0, 0, 1, 1])
        codes = builder.bitcast(builder.lshr(twice, twice.type([0, 4, 0, 4])), vector_of(I8, 32))
        codes = builder.and_(codes, constant_like(codes, 15))
        tables = (emit.shuffle(builder, self._table, list(range(first, first + 32))) for first in (0, 32))
        low, high = (emit.call(builder, "llvm.x86.avx2.pshuf.b", codes.type, table, codes) for table in tables)
        return _interleaved(builder, low, high)

    def _floats(self, words: Value, nibble: int, vector: int) -> Value:
        builder = self.builder
        codes = builder.and_(builder.lshr(words, constant_like(words, 4 * nibble)), constant_like(words, 15))
        if self._zeros:
            return builder.sitofp(builder.sub(codes, self._zeros[vector]), vector_of(F32))
        if ARM:
            values = vector_of(F32)(None)
            for lane in map(I32, range(LANES)):
                value = emit.read(builder, self.table.at(builder.zext(builder.extract_element(codes, lane), I64)), F32)
                values = builder.insert_element(values, value, lane)
            return values
        if AVX512:
            return emit.call(builder, "llvm.x86.avx512.permvar.sf.512", vector_of(F32), self._table, codes)
        halves = (emit.shuffle(builder, self._table, list(range(first, first + 8))) for first in (0, 8))
        low, high = (emit.call(builder, "llvm.x86.avx2.permps", vector_of(F32), half, codes) for half in halves)
        return builder.select(builder.icmp_unsigned("<", codes, constant_like(codes, 8)), low, high)


def _interleaved(builder: Builder, low: Value, high: Value) -> Plane:
    """Two vectors of bfloat16 pairs, from the first and the last eight of every 16 bytes, as x86 joins them."""
    count = low.type.count
    orders = (
        [start + i + source for start in range(first, count, 16) for i in range(8) for source in (0, count)]
        for first in (0, 8)
    )
    joined = (builder.shuffle_vector(low, high, vector_of(I32, count)(order)) for order in orders)
    return [builder.bitcast(pairs, vector_of(I32)) for pairs in joined]


def format_class(name: str) -> type[Format]:
    return {4: Nibbles, 8: Bytes, 12: Split}.get(BITS[name], Dense)
