"""The schema that a tool's arguments are held to, and how they are written."""

from dataclasses import dataclass, replace
from typing import Self

import regex

from shoal_router.request import Tool
from shoal_router.tools.markup import PARAMETER_KEY
from shoal_router.tools.schema import Branch, Schema, SchemaExpander, SchemaExpansionError

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_RECORD_KEYWORDS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"} | _NOTES
_KEYWORDS_WITHOUT_TAGS = ("const", "enum", "patternProperties", "minProperties", "maxProperties")
# The parser expands a parameter's schema once for each.
_MAX_TAGGED_OBJECTS = 16


@dataclass(frozen=True)
class Arguments:
    schema: Schema
    is_strict: bool
    # Whether the model is used to an element for each parameter.
    prefers_tags: bool

    @classmethod
    def of(cls, tool: Tool, prefers_tags: bool) -> Self:
        schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
        if _is_record(schema):
            # JSON Schema would allow other keys too, but the function behind the tool would not.
            schema = {"additionalProperties": False} | schema
        return cls(schema, tool.strict, prefers_tags)

    @property
    def is_record(self) -> bool:
        return _is_record(self.schema)

    def find_tagged_objects(self, expander: SchemaExpander) -> list[Branch]:
        """The branches of the schema that are written as elements. Any other is written as JSON."""
        try:
            branches = expander.expand_schemas([self.schema]) if self.prefers_tags else []
        except SchemaExpansionError:
            return []
        return [
            branch
            for branch in branches[:_MAX_TAGGED_OBJECTS]
            if not branch.has_any_keyword(_KEYWORDS_WITHOUT_TAGS)
            and all(regex.fullmatch(PARAMETER_KEY, key) for key in branch.named_keys)
        ]

    def looser(self) -> list[Self]:
        """With only the parameters' names and types, and then as any object."""
        schemas: list[Schema] = [{"type": "object"}]
        if _is_record(self.schema):
            parts = self.schema["properties"].items()
            types = {key: {"type": part["type"]} if "type" in part else {} for key, part in parts}
            schemas.insert(0, self.schema | {"properties": types})
        return [replace(self, schema=schema) for schema in schemas]


def _is_record(schema: Schema) -> bool:
    """Whether it does no more than list properties."""
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _RECORD_KEYWORDS
        and isinstance(properties, dict)
        and all(isinstance(part, dict) for part in properties.values())
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
    )
