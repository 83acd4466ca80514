"""Parses a gRPC request, within limits that keep one from stalling the rest.

A field can take two bytes on the wire and over a hundred once parsed, so fields are counted first.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from shoal_proto.errors import InvalidRequestError
from shoal_router.api.body import MAX_VALUES

_Message = TypeVar("_Message", bound=Message)

MAX_FIELDS = 100_000
# Token ids are packed into one field, in up to three bytes each.
_MAX_PACKED_BYTES = 3 * MAX_VALUES
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10


def parse_message(data: bytes, kind: type[_Message]) -> _Message:
    try:
        if len(data) > 2 * MAX_FIELDS:
            _check_size(data, kind)
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(f"The message is not a valid {kind.__name__}, with UTF-8 in its strings.") from None


def _check_size(data: bytes, kind: type[Message]) -> None:
    num_packed_bytes = 0
    for count, size in enumerate(_fields(memoryview(data), kind.DESCRIPTOR), 1):
        num_packed_bytes += size
        if count > MAX_FIELDS or num_packed_bytes > _MAX_PACKED_BYTES:
            raise InvalidRequestError(
                f"The message must have at most {MAX_FIELDS:,} fields, and {_MAX_PACKED_BYTES:,} bytes of token ids."
            )


def _fields(data: memoryview, descriptor: Any) -> Iterator[int]:
    """For each field, at any depth, the bytes of the numbers that are packed into it. No request type is recursive."""
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        field, wire_type = descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF), tag & 7
        size, is_packed = _FIXED_BYTES.get(wire_type, 0), False
        if wire_type == _VARINT:
            _, position = _varint(data, position)
        elif wire_type == _DELIMITED:
            size, position = _varint(data, position)
            if field and field.message_type:
                yield from _fields(data[position : position + size], field.message_type)
            is_packed = field and field.cpp_type not in (field.CPPTYPE_STRING, field.CPPTYPE_MESSAGE)
        position += size
        yield size if is_packed else 0


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """A number, and the position after it."""
    value = 0
    for place, byte in enumerate(data[position : position + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, position + place + 1
    raise DecodeError
