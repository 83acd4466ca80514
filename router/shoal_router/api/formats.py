"""The many ways in which clients ask for structured output, and the Format that each means."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from shoal_proto.errors import InvalidRequestError
from shoal_router.api.body import parse
from shoal_router.api.errors import refusal
from shoal_router.api.refused import Refused, refuse_unsupported
from shoal_router.request import Format

_ANY_OBJECT = {"type": "object"}
_TYPES = "text, json_schema, json_object, json, regex, choice or grammar"
# Far past what a grammar may be. It bounds only the work of parsing a schema that comes as a string.
_MAX_SCHEMA_CHARS = 1 << 21


class TypedFormat(Struct):
    type: Annotated[str, Meta(description=f"One of {_TYPES}.")]
    # Where TGI has the schema or the pattern.
    value: dict[str, Any] | str | list[str] | None = None
    # Where OpenAI's chat has the schema, under `schema`.
    json_schema: dict[str, Any] | None = None
    # Where Responses, Anthropic and LangChain have it.
    schema: dict[str, Any] | str | None = None


class StructuredOutputs(Struct):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    disable_additional_properties: Refused = None
    disable_any_whitespace: Refused = None
    structural_tag: Refused = None
    whitespace_pattern: Refused = None

    def typed(self) -> dict[str, TypedFormat]:
        refuse_unsupported(self, "structured_outputs.")
        values = {kind: getattr(self, kind) for kind in ("json", "regex", "choice", "grammar")}
        values["json_object"] = _ANY_OBJECT if self.json_object else None
        return {f"structured_outputs.{kind}": TypedFormat(kind, v) for kind, v in values.items() if v is not None}


def typed_format(typed: TypedFormat | None, field: str) -> Format | None:
    match typed:
        case None | TypedFormat("text"):
            return None
        case TypedFormat("json" | "json_object" | "json_schema"):
            return Format("json", _schema(typed, field))
        case TypedFormat("regex", str(pattern)):
            return Format("regex", pattern)
        case TypedFormat("grammar", str(grammar)):
            return Format("grammar", grammar)
        case TypedFormat("choice", list(choices)):
            return Format("choice", choices)
        case TypedFormat("regex" | "grammar" | "choice" as kind):
            raise refusal(field, f"needs {'a list of strings' if kind == 'choice' else 'a string'} as its `value`")
    raise refusal(field, f"must have the type {_TYPES}")


def _schema(typed: TypedFormat, field: str) -> dict[str, Any]:
    schema: object = typed.value if typed.schema is None else typed.schema
    if typed.json_schema is not None:
        schema = typed.json_schema.get("schema")
    elif typed.type == "json_schema" and isinstance(typed.value, dict):
        schema = typed.value.get("schema")
    if schema is None and typed.type != "json_schema":
        return _ANY_OBJECT
    if isinstance(schema, str):
        schema = _decode(schema, field)
    if not isinstance(schema, dict):
        raise refusal(field, "needs a JSON object as its `schema`")
    return schema


def _decode(schema: str, field: str) -> object:
    if len(schema) > _MAX_SCHEMA_CHARS:
        raise refusal(field, f"has a schema of more than {_MAX_SCHEMA_CHARS} characters")
    try:
        return parse(schema.encode(), Any)
    except InvalidRequestError as error:
        raise refusal(field, f"has a schema that cannot be read: {str(error).rstrip('.')}") from error
