"""`Vector`, one register of float32, with arithmetic. A scalar on the right of an operator stands for every lane.

These are LLVM's portable operations, so one kernel source compiles for AVX-512, AVX2 and NEON.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from numba import types
from numba.extending import intrinsic, models, register_model

from shoal_kernels.cpu import emit
from shoal_kernels.cpu.emit import F32, I1, I32, STORAGE, Builder, Lowering, Value, compiled, vector_of
from shoal_kernels.cpu.target import LANES
from shoal_kernels.cpu.view import ViewType, address_of, overload_operator

Vector: TypeAlias = Any
LOG2_E = 1.4426950408889634


class VectorType(types.Type):
    pass


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, vector_of(F32))


VECTOR = VectorType("Vector")


def _operation(result: Any, code: Callable[..., Value]) -> Callable[..., Lowering]:
    """Types an operation on vectors, any of which may be given as a scalar."""

    def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        vectors = [
            value if kind == VECTOR else emit.broadcast(builder, context.cast(builder, value, kind, types.float32))
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return code(builder, *vectors)

    return lambda *operands: (result(*operands), lower)


def _unary(code: Callable[..., Value], result: Any = VECTOR) -> Any:
    return intrinsic(lambda typer, a: _operation(result, code)(a))


def _binary(code: Callable[..., Value], result: Any = VECTOR) -> Any:
    return intrinsic(lambda typer, a, b: _operation(result, code)(a, b))


def _ternary(code: Callable[..., Value]) -> Any:
    return intrinsic(lambda typer, a, b, c: _operation(VECTOR, code)(a, b, c))


def _larger(builder: Builder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


def _across_lanes(builder: Builder, vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Folds the upper half onto the lower until one lane is left."""
    while half := vector.type.count // 2:
        lanes = list(range(2 * half))
        vector = combine(emit.shuffle(builder, vector, lanes[:half]), emit.shuffle(builder, vector, lanes[half:]))
    return builder.extract_element(vector, I32(0))


def _any_at_most(builder: Builder, a: Value, b: Value) -> Value:
    return emit.call(builder, f"llvm.vector.reduce.or.v{LANES}i1", I1, builder.fcmp_ordered("<=", a, b))


def _low_bits_as_exponent(builder: Builder, vector: Value) -> Value:
    bits = builder.bitcast(vector, vector_of(I32))
    return builder.bitcast(builder.shl(bits, emit.constant_like(bits, 23)), vector.type)


splat = _unary(lambda builder, a: a)
multiply_add = _ternary(emit.fused_multiply_add)
# Both keep a NaN in their first operand.
maximum = _binary(_larger)
minimum = _binary(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", b, a), b, a))
any_at_most = _binary(_any_at_most, types.boolean)
# (key, bound, value): the value where the key is at most the bound, and zero elsewhere.
where_at_most = _ternary(lambda builder, a, b, c: builder.select(builder.fcmp_ordered("<=", a, b), c, c.type(None)))
lane_sum = _unary(lambda builder, a: _across_lanes(builder, a, builder.fadd), types.float32)
lane_max = _unary(lambda builder, a: _across_lanes(builder, a, lambda x, y: _larger(builder, x, y)), types.float32)
_power_of_two = _unary(_low_bits_as_exponent)


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    apply = _binary(lambda builder, a, b: getattr(builder, instruction)(a, b))
    overload_operator(operation, VectorType, lambda a, b: apply(a, b))


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def load(typer: Any, view: ViewType, index: Any) -> Lowering:
    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        stored = emit.read(builder, address_of(builder, view, *values), vector_of(STORAGE[view.dtype]))
        return emit.widen(builder, stored, view.dtype)

    return VECTOR(view, types.int64), code


@intrinsic
def store(typer: Any, view: ViewType, index: Any, vector: Any) -> Lowering:
    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> None:
        emit.write(builder, address_of(builder, view, *values[:2]), emit.narrow(builder, values[2], view.dtype))

    return types.void(view, types.int64, VECTOR), code


def _lanes_before(builder: Builder, index: Value, end: Value) -> Value:
    left = emit.broadcast(builder, builder.trunc(builder.sub(end, index), I32))
    return builder.icmp_signed("<", left.type(list(range(LANES))), left)


def _masked(builder: Builder, access: str, kind: Value, result: Value, *arguments: Value) -> Value:
    element = "f32" if kind.element == F32 else "i16"
    return emit.call(builder, f"llvm.masked.{access}.v{LANES}{element}.p0", result, *arguments)


@intrinsic
def load_before(typer: Any, view: ViewType, index: Any, end: Any, fill: Any) -> Lowering:
    """Reads nothing at or past `end`: those lanes hold `fill`."""

    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        kind = vector_of(STORAGE[view.dtype])
        fills = emit.narrow(builder, emit.broadcast(builder, values[3]), view.dtype)
        address, mask = address_of(builder, view, *values[:2]), _lanes_before(builder, values[1], values[2])
        return emit.widen(builder, _masked(builder, "load", kind, kind, address, I32(1), mask, fills), view.dtype)

    return VECTOR(view, types.int64, types.int64, types.float32), code


@intrinsic
def store_before(typer: Any, view: ViewType, index: Any, end: Any, vector: Any) -> Lowering:
    """Writes nothing at or past `end`."""

    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> None:
        stored = emit.narrow(builder, values[3], view.dtype)
        address, mask = address_of(builder, view, *values[:2]), _lanes_before(builder, values[1], values[2])
        _masked(builder, "store", stored.type, emit.VOID, stored, address, I32(1), mask)

    return types.void(view, types.int64, types.int64, VECTOR), code


@compiled
def exp2(x: Vector) -> Vector:
    """Within 2e-7, for x up to 128. Exactly 1 at 0, and exactly 0 from -127 down."""
    x = maximum(x, -127.0)
    # This sum has no bits left for a fraction, so its low bits are round(x) + 127: the exponent field of 2**round(x).
    shift = 1.5 * 2**23 + 127
    rounded = x + shift
    fraction = x - (rounded - shift)
    result = multiply_add(fraction, 0.0013218672247603536, 0.009671698324382305)
    result = multiply_add(fraction, result, 0.05550893023610115)
    result = multiply_add(fraction, result, 0.24022237956523895)
    result = multiply_add(fraction, result, 0.6931468844413757)
    return multiply_add(fraction, result, 1.0) * _power_of_two(rounded)
