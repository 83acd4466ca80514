"""Declares the request fields that shoal cannot apply, and refuses them by name."""

from functools import cache
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from shoal_router.api.errors import refusal

# Refused unless it is null or has the field's default. With a default of None, any empty value is accepted too.
Refused = Annotated[Any, Meta(extra_json_schema={"x-refused": True})]
# For a field where 0 or an empty object enables the feature. Only null and false are accepted.
RefusedIfSet = Annotated[Any, Meta(extra_json_schema={"x-refused": "if set"})]


def refuse_unsupported(source: Struct, prefix: str = "") -> None:
    """`prefix` is the path of a nested object in the request body, such as `reasoning.`."""
    for field in _get_refused_fields(type(source)):
        value = getattr(source, field.name)
        if value is None or value == field.default:
            continue
        if field.default is not None:
            default = msgspec.json.encode(field.default).decode()
            raise refusal(prefix + field.encode_name, f"is not supported unless it is {default}")
        if value or (field.type == RefusedIfSet and value is not False):
            raise refusal(prefix + field.encode_name, "is not supported")


@cache
def _get_refused_fields(struct_type: type[Struct]) -> list[msgspec.structs.FieldInfo]:
    return [field for field in msgspec.structs.fields(struct_type) if field.type in (Refused, RefusedIfSet)]
