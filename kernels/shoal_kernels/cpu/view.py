"""`View`, the kernels' pointer: an address, the type of what lies there, and the stride between rows.

`view[i]` reads or writes one element, with every float as float32, and `view + n` moves along a row.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, make_attribute_wrapper, models, overload, register_model

from shoal_kernels.cpu import emit
from shoal_kernels.cpu.emit import BYTES, I64, STORAGE, Builder, Lowering, Value

View: TypeAlias = Any
NOTHING = "nothing"


class ViewType(types.Type):
    """`dtype` is a number's type; or the name of a packed format, whose view counts bytes; or NOTHING."""

    def __init__(self, dtype: str) -> None:
        self.dtype = dtype
        self.scalar = types.float32 if "float" in dtype else types.int64
        super().__init__(f"View[{dtype}]")


@register_model(ViewType)
class _ViewModel(models.StructModel):
    def __init__(self, manager: Any, kind: ViewType) -> None:
        super().__init__(manager, kind, [("address", types.voidptr), ("stride", types.int64)])


make_attribute_wrapper(ViewType, "stride", "stride")


def make_view(builder: Builder, address: Value, stride: Value) -> Value:
    return cgutils.make_anonymous_struct(builder, [address, stride])


def address_of(builder: Builder, kind: ViewType, view: Value, index: Value | int = 0) -> Value:
    return emit.advance(builder, builder.extract_value(view, 0), index, BYTES.get(kind.dtype, 1))


def stride_of(builder: Builder, view: Value) -> Value:
    return builder.extract_value(view, 1)


@dataclass(frozen=True)
class Operand:
    """A view, for code that emits IR."""

    builder: Builder
    kind: ViewType
    view: Value

    def __bool__(self) -> bool:
        return self.dtype != NOTHING

    @property
    def dtype(self) -> str:
        return self.kind.dtype

    def at(self, index: Value | int = 0, row: int = 0) -> Value:
        start = address_of(self.builder, self.kind, self.view, index)
        return emit.advance(self.builder, start, stride_of(self.builder, self.view), row * BYTES.get(self.dtype, 1))

    def integer(self, index: Value | int) -> Value:
        return self.builder.sext(emit.read(self.builder, self.at(index), STORAGE[self.dtype]), I64)


def operands(builder: Builder, signature: Any, values: list[Value]) -> list[Any]:
    """An intrinsic's arguments, with each view as an `Operand`."""

    def operand(kind: Any, value: Value) -> Any:
        if isinstance(kind, types.BaseTuple):
            return list(map(operand, kind, cgutils.unpack_tuple(builder, value)))
        return Operand(builder, kind, value) if isinstance(kind, ViewType) else value

    return list(map(operand, signature.args, values))


@intrinsic
def row(typer: Any, view: ViewType, index: Any) -> Lowering:
    """The view that starts `index` rows further on."""

    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        stride = stride_of(builder, values[0])
        return make_view(builder, address_of(builder, view, values[0], builder.mul(values[1], stride)), stride)

    return view(view, types.int64), code


@intrinsic
def carve(typer: Any, memory: ViewType, like: ViewType, stride: Any) -> Lowering:
    """The same memory, as rows of `stride` elements of the type that `like` holds."""

    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return make_view(builder, address_of(builder, memory, values[0]), values[2])

    return like(memory, like, types.int64), code


@intrinsic
def address(typer: Any, view: ViewType) -> Lowering:
    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return builder.ptrtoint(address_of(builder, view, values[0]), I64)

    return types.int64(view), code


@intrinsic
def nothing(typer: Any) -> Lowering:
    return ViewType(NOTHING)(), lambda context, builder, *_: make_view(builder, cgutils.voidptr_t(None), I64(0))


@intrinsic
def element_bytes(typer: Any, view: ViewType) -> Lowering:
    return types.int64(view), lambda *_: I64(BYTES.get(view.dtype, 1))


@intrinsic
def _offset(typer: Any, view: ViewType, count: Any) -> Lowering:
    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        return make_view(builder, address_of(builder, view, *values), stride_of(builder, values[0]))

    return view(view, types.int64), code


@intrinsic
def _get(typer: Any, view: ViewType, index: Any) -> Lowering:
    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        stored = emit.read(builder, address_of(builder, view, *values), STORAGE[view.dtype])
        if view.scalar == types.float32:
            return emit.widen(builder, stored, view.dtype)
        return context.cast(builder, stored, getattr(types, view.dtype), types.int64)

    return view.scalar(view, types.int64), code


@intrinsic
def get_or_one(typer: Any, view: ViewType, index: Any) -> Lowering:
    """`view[index]` of floats, or 1 from a view of nothing."""

    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        if view.dtype == NOTHING:
            return emit.F32(1)
        return emit.widen(
            builder, emit.read(builder, address_of(builder, view, *values), STORAGE[view.dtype]), view.dtype
        )

    return types.float32(view, types.int64), code


@intrinsic
def _set(typer: Any, view: ViewType, index: Any, value: Any) -> Lowering:
    def code(context: Any, builder: Builder, signature: Any, values: list[Value]) -> None:
        if view.scalar == types.float32:
            stored = emit.narrow(builder, values[2], view.dtype)
        else:
            stored = context.cast(builder, values[2], types.int64, getattr(types, view.dtype))
        emit.write(builder, address_of(builder, view, *values[:2]), stored)

    return types.void(view, types.int64, view.scalar), code


def overload_operator(operation: Callable[..., Any], kind: type, implementation: Callable[..., Any]) -> None:
    """Gives an operator a meaning in kernels, when its first operand is of the given Numba type."""

    @functools.wraps(implementation)
    def choose(*arguments: Any) -> Callable[..., Any] | None:
        return implementation if isinstance(arguments[0], kind) else None

    overload(operation, jit_options=emit.OPTIONS)(choose)


overload_operator(operator.add, ViewType, lambda view, count: _offset(view, count))
overload_operator(operator.getitem, ViewType, lambda view, index: _get(view, index))
overload_operator(operator.setitem, ViewType, lambda view, index, value: _set(view, index, value))
