"""Helpers for writing LLVM IR: the types of stored numbers, and conversions between them and float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit
from numba.core import cgutils

from shoal_kernels.cpu.target import BF16_DOT, LANES
from shoal_kernels.quantized import FP8_MAX

Builder: TypeAlias = Any
Value: TypeAlias = Any
# What a Numba intrinsic returns: its signature, and a function that emits its code.
Lowering: TypeAlias = tuple[Any, Callable[..., Value]]

# Kernels never raise and never allocate. Fast math stays off, so that sums keep the order they are written in.
OPTIONS = {"error_model": "numpy", "_nrt": False}
compiled = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)


class BFloatType(ir.Type):
    """LLVM's bfloat, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)


I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
VOID = ir.VoidType()
FP8 = "float8_e4m3fn"
STORAGE = {FP8: I8, "bfloat16": I16, "float16": I16, "float32": F32, "uint8": I8, "int32": I32, "int64": I64}
BYTES = {FP8: 1, "bfloat16": 2, "float16": 2, "float32": 4, "uint8": 1, "int32": 4, "int64": 8}
# `decode_fp8` returns values divided by this: the exponent bias is 15 in float16 and 7 in fp8.
FP8_DECODE_DIVISOR = 256.0


def vector_of(element: ir.Type, count: int = LANES) -> ir.Type:
    return ir.VectorType(element, count)


def shaped_like(value: Value, element: ir.Type) -> ir.Type:
    return vector_of(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def constant_like(value: Value, number: float) -> Value:
    return value.type([number] * value.type.count if isinstance(value.type, ir.VectorType) else number)


def call(builder: Builder, name: str, result: ir.Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Builder, vector: Value, lanes: list[int]) -> Value:
    return builder.shuffle_vector(vector, vector, vector_of(I32, len(lanes))(lanes))


def broadcast(builder: Builder, scalar: Value, count: int = LANES) -> Value:
    return shuffle(builder, builder.insert_element(vector_of(scalar.type, count)(None), scalar, I32(0)), [0] * count)


def fused_multiply_add(builder: Builder, a: Value, b: Value, addend: Value) -> Value:
    return call(builder, f"llvm.fma.v{LANES}f32", a.type, a, b, addend)


def advance(builder: Builder, address: Value, count: Value | int, element_bytes: int = 1) -> Value:
    return builder.gep(address, [builder.mul(I64(count) if isinstance(count, int) else count, I64(element_bytes))])


def read(builder: Builder, address: Value, kind: ir.Type) -> Value:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def write(builder: Builder, address: Value, value: Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def prefetch(builder: Builder, address: Value, once: bool = False) -> None:
    """Into the second-level cache; or, for what will be read only `once`, past the caches that hold other things."""
    call(builder, "llvm.prefetch.p0", VOID, address, I32(0), I32(0 if once else 2), I32(1))


@contextmanager
def rolled_loop(builder: Builder, start: Value, stop: Value) -> Iterator[Value]:
    """Counts from `start` up to a larger `stop`. Unrolling it would spill registers and halve a tile's speed."""
    before, body = builder.block, builder.append_basic_block("rolled")
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(start, before)
    yield index
    following, after = builder.add(index, I64(1)), builder.append_basic_block("after_rolled")
    index.add_incoming(following, builder.block)
    # LLVM wants a loop's options in a node that lists itself first.
    options = ir.MDValue(builder.module, [], str(len(builder.module.metadata)))
    options.operands = options, builder.module.add_metadata(["llvm.loop.unroll.disable"])
    builder.cbranch(builder.icmp_signed("<", following, stop), body, after).set_metadata("llvm.loop", options)
    builder.position_at_end(after)


@contextmanager
def runs(builder: Builder, start: Value, stop: Value, length: Value) -> Iterator[tuple[Value, Value, Value]]:
    """The number, start and stop of each run of `length` in a range that starts with a whole one."""
    bounds = (builder.udiv(builder.add(at, builder.sub(length, I64(1))), length) for at in (start, stop))
    with rolled_loop(builder, *bounds) as number:
        first = builder.mul(number, length)
        end = builder.add(first, length)
        yield number, first, builder.select(builder.icmp_signed("<", end, stop), end, stop)


def widen(builder: Builder, stored: Value, dtype: str) -> Value:
    """A stored scalar or vector as float32."""
    if dtype == "bfloat16":
        bits = builder.zext(stored, shaped_like(stored, I32))
        return builder.bitcast(builder.shl(bits, constant_like(bits, 16)), shaped_like(stored, F32))
    if dtype == "float16":
        return builder.fpext(builder.bitcast(stored, shaped_like(stored, ir.HalfType())), shaped_like(stored, F32))
    return stored


def narrow(builder: Builder, value: Value, dtype: str) -> Value:
    """A float32 scalar or vector as it is stored, rounded to the nearest, ties to even."""
    if dtype == FP8:
        return _encode_fp8(builder, value)
    if dtype == "float16" or (dtype == "bfloat16" and BF16_DOT):
        kind = ir.HalfType() if dtype == "float16" else BFloatType()
        return builder.bitcast(builder.fptrunc(value, shaped_like(value, kind)), shaped_like(value, I16))
    if dtype == "bfloat16":
        bits = builder.bitcast(value, shaped_like(value, I32))
        odd = builder.and_(builder.lshr(bits, constant_like(bits, 16)), constant_like(bits, 1))
        rounded = builder.add(builder.add(bits, constant_like(bits, 0x7FFF)), odd)
        return builder.trunc(builder.lshr(rounded, constant_like(bits, 16)), shaped_like(value, I16))
    return value


def decode_fp8(builder: Builder, shifted_codes: Value) -> Value:
    """Converts int16 lanes with a sign-extended fp8 code from bit 7 up to float32, divided by FP8_DECODE_DIVISOR."""
    # The exponent and mantissa are at the low end of a float16's exponent, which also converts subnormals exactly.
    return widen(builder, builder.and_(shifted_codes, constant_like(shifted_codes, ~0x407F)), "float16")


def _encode_fp8(builder: Builder, value: Value) -> Value:
    """Converts a float32 scalar, and saturates at FP8_MAX."""
    magnitude = call(builder, "llvm.fabs.f32", F32, value)
    bits = builder.bitcast(
        builder.select(builder.fcmp_ordered("<", magnitude, F32(FP8_MAX)), magnitude, F32(FP8_MAX)), I32
    )
    # Drops 20 mantissa bits, and changes the exponent bias from 127 to 7.
    rounded = builder.add(builder.add(bits, I32(0x7FFFF)), builder.and_(builder.lshr(bits, I32(20)), I32(1)))
    normal = builder.sub(builder.lshr(rounded, I32(20)), I32(120 << 3))
    # At 2**14, a float32's last bit is worth 2**-9, the smallest subnormal, so the sum's low byte is the code.
    subnormal = builder.bitcast(builder.fadd(magnitude, F32(2.0**14)), I32)
    code = builder.select(builder.fcmp_ordered("<", magnitude, F32(2.0**-6)), subnormal, normal)
    code = builder.select(builder.fcmp_unordered("uno", value, value), I32(0x7F), code)
    sign = builder.and_(builder.lshr(builder.bitcast(value, I32), I32(24)), I32(0x80))
    return builder.trunc(builder.or_(code, sign), I8)
