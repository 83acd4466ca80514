"""The one inner loop: up to TILE_ROWS rows times PANEL columns, with the sums in registers.

Each sum adds its products in order of depth, whatever the number of rows. This is what makes every matrix product
batch-invariant. Every format of matrix, and the KV pages, use this loop, and differ only in how weights are fetched.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shoal_kernels.cpu import emit
from shoal_kernels.cpu.emit import F32, I32, I64, STORAGE, Builder, Lowering, Value, vector_of
from shoal_kernels.cpu.target import LANES, TILE_ROWS, TILE_VECTORS
from shoal_kernels.cpu.view import Operand, ViewType

# The weights of PANEL columns, as TILE_VECTORS vectors: float32 for one depth, or pairs of bfloat16 in int32 for two.
Plane = list[Value]


def pairing_of(dtype: str) -> int:
    """The depths in a plane. bfloat16 keeps two in each 32-bit lane, as its dot-product instruction wants them.

    An fp8 KV page also stores pairs, so that one load gives the two planes that the instruction needs.
    """
    return 2 if dtype in ("bfloat16", emit.FP8) else 1


@intrinsic
def pairing(typer: Any, weights: ViewType) -> Lowering:
    return types.int64(weights), lambda *_: I64(pairing_of(weights.dtype))


def read_weights(builder: Builder, address: Value, dtype: str) -> Value:
    """One vector of a plane."""
    if dtype == "bfloat16":
        return emit.read(builder, address, vector_of(I32))
    return emit.widen(builder, emit.read(builder, address, vector_of(STORAGE[dtype])), dtype)


def planes_for(builder: Builder, planes: Iterable[Plane], x_dtype: str) -> Iterator[Plane]:
    """The same weights in the form that multiplies inputs of this type. Floats must be exact in bfloat16."""
    planes = iter(planes)
    for plane in planes:
        words = [builder.bitcast(vector, vector_of(I32)) for vector in plane]
        shift, high = (emit.constant_like(words[0], number) for number in (16, -1 << 16))
        if (plane[0].type.element == I32) == (x_dtype == "bfloat16"):
            yield plane
        elif x_dtype == "bfloat16":
            odd = [builder.bitcast(vector, vector_of(I32)) for vector in next(planes)]
            yield [builder.or_(builder.lshr(low, shift), top) for low, top in zip(words, odd, strict=True)]
        else:
            yield [builder.bitcast(builder.shl(pair, shift), vector_of(F32)) for pair in words]
            yield [builder.bitcast(builder.and_(pair, high), vector_of(F32)) for pair in words]


class Tile:
    """Emits the code for a tile of one height."""

    def __init__(self, builder: Builder, rows: int) -> None:
        self._builder, self.num_sums = builder, rows * TILE_VECTORS
        self._sums = [[cgutils.alloca_once(builder, vector_of(F32)) for _ in range(TILE_VECTORS)] for _ in range(rows)]

    def clear(self) -> None:
        for row in self._sums:
            for total in row:
                self._builder.store(vector_of(F32)(None), total)

    def load(self, source: Operand) -> None:
        for total, address, _ in self._beside(source):
            self._builder.store(emit.read(self._builder, address, vector_of(F32)), total)

    def store(self, target: Operand) -> None:
        for total, address, _ in self._beside(target):
            emit.write(self._builder, address, self._builder.load(total))

    def add_scaled(self, target: Operand, scales: list[Value]) -> None:
        builder = self._builder
        for total, address, vector in self._beside(target):
            before = emit.read(builder, address, vector_of(F32))
            emit.write(builder, address, emit.fused_multiply_add(builder, builder.load(total), scales[vector], before))

    def multiply(self, x: Operand, depth: Value, planes: Iterable[Plane]) -> None:
        """Adds the products of consecutive planes with the inputs from `depth` on."""
        builder = self._builder
        for plane in planes_for(builder, planes, x.dtype):
            for row, sums in enumerate(self._sums):
                inputs = emit.broadcast(builder, emit.read(builder, x.at(depth, row), plane[0].type.element))
                for total, weights in zip(sums, plane, strict=True):
                    builder.store(_PRODUCTS[x.dtype](builder, weights, inputs, builder.load(total)), total)
            depth = builder.add(depth, I64(pairing_of(x.dtype)))

    def _beside(self, view: Operand) -> Iterator[tuple[Value, Value, int]]:
        for row, sums in enumerate(self._sums):
            for vector, total in enumerate(sums):
                yield total, view.at(vector * LANES, row), vector


def tiles(builder: Builder, rows: Value) -> Iterator[Tile]:
    """A tile of each height, under the branch that takes it."""
    builder.function.attributes.add("noinline")
    for height in range(1, TILE_ROWS + 1):
        with builder.if_then(builder.icmp_signed("==", rows, I64(height))):
            yield Tile(builder, height)


def _dot_pairs(builder: Builder, a: Value, b: Value, addend: Value) -> Value:
    pairs = (builder.bitcast(each, vector_of(emit.BFloatType(), 2 * LANES)) for each in (a, b))
    return emit.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", addend.type, addend, *pairs)


_PRODUCTS: dict[str, Callable[..., Value]] = {"bfloat16": _dot_pairs, "float32": emit.fused_multiply_add}
