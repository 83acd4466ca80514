"""Expands a JSON Schema into a union of branches with no top-level `$ref`, `allOf`, `anyOf` or `oneOf`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, get_args
from urllib.parse import unquote

import msgspec

Schema = dict[str, Any]
Subschema = Schema | bool

_Type = Literal["null", "boolean", "integer", "number", "string", "array", "object"]
ALL_TYPES: frozenset[str] = frozenset(get_args(_Type))
STRING_KEYWORDS = frozenset({"const", "enum", "minLength", "maxLength", "pattern", "format"})
SCALAR_KEYWORDS = STRING_KEYWORDS | {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# The keywords that llguidance enforces, apart from `type` and those that expansion removes.
VALUE_KEYWORDS = SCALAR_KEYWORDS | {
    *("items", "additionalItems", "prefixItems", "minItems", "maxItems"),
    *("properties", "additionalProperties", "patternProperties", "required", "minProperties", "maxProperties"),
}
# An expansion can be exponential in the schema's size. A unit of work takes about a microsecond.
_MAX_WORK = 400_000
_WORK_PER_STEP = 10
# No output has so many items or characters. Lark takes only 32-bit repetition counts.
_UNREACHABLE_SIZE = 1 << 30
_MAX_SCHEMAS_PER_BRANCH = 64


class SchemaExpansionError(Exception):
    """The schema is malformed, is too large to expand, or has a reference that is not a local JSON pointer."""


class _KeywordTypes(msgspec.Struct, rename="camel"):
    type: _Type | list[_Type] = []
    enum: list[Any] = []
    ref: str = msgspec.field(default="", name="$ref")
    all_of: list[Any] = []
    any_of: list[Any] = []
    one_of: list[Any] = []
    properties: dict[str, Any] = {}
    required: list[str] = []
    prefix_items: list[Any] = []
    min_items: int = 0
    max_items: int = 0
    min_length: int = 0
    max_length: int = 0
    pattern: str = ""
    format: str = ""
    minimum: float = 0
    maximum: float = 0
    # Draft 4 has booleans here.
    exclusive_minimum: float | bool = 0
    exclusive_maximum: float | bool = 0
    multiple_of: float = 1


@dataclass(frozen=True)
class Branch:
    """The values that have one of `types` and satisfy the VALUE_KEYWORDS of every one of `schemas`."""

    types: frozenset[str] = ALL_TYPES
    schemas: tuple[Schema, ...] = ()

    def get_values(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self.schemas if keyword in schema]

    def has_any_keyword(self, keywords: Iterable[str]) -> bool:
        return any(map(self.get_values, keywords))

    def get_bounds(self, min_keyword: str, max_keyword: str) -> tuple[int, int | None]:
        upper_bounds = (bound for bound in self.get_values(max_keyword) if bound < _UNREACHABLE_SIZE)
        return max([0, *self.get_values(min_keyword)]), min(upper_bounds, default=None)

    @cached_property
    def required_keys(self) -> dict[str, None]:
        """An ordered set."""
        return dict.fromkeys(key for keys in self.get_values("required") for key in keys)

    @cached_property
    def named_keys(self) -> list[str]:
        return [*dict.fromkeys(key for keys in self.get_values("properties") for key in keys) | self.required_keys]

    def get_property_schemas(self, key: str | None) -> list[Subschema]:
        """None stands for any key that is not named. It ignores `patternProperties`."""
        return [each.get("properties", {}).get(key, each.get("additionalProperties", True)) for each in self.schemas]

    def get_item_schemas(self, index: int) -> list[Subschema]:
        prefixes = ((schema, schema.get("prefixItems", [])) for schema in self.schemas)
        return [prefix[index] if index < len(prefix) else schema.get("items", True) for schema, prefix in prefixes]


class SchemaExpander:
    """Expands parts of one root schema, with a cache and a limit on the total work."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._remaining_work = _MAX_WORK
        self._branches_by_ids: dict[tuple[int, ...], list[Branch]] = {}

    def expand_schemas(self, schemas: list[Subschema]) -> list[Branch]:
        """The branches of the intersection of `schemas`. `oneOf` is treated as `anyOf`."""
        if (ids := tuple(map(id, schemas))) not in self._branches_by_ids:
            self._branches_by_ids[ids] = list(self._iterate_branches(schemas))
        return self._branches_by_ids[ids]

    def charge_work(self, amount: int) -> None:
        self._remaining_work -= amount
        if self._remaining_work < 0:
            raise SchemaExpansionError("It has too many combinations of subschemas.")

    def _iterate_branches(self, schemas: list[Subschema]) -> Iterator[Branch]:
        # Each entry has a partial branch, the schemas still to apply to it, and the ids of those already applied.
        stack: list[tuple[Branch, list[Subschema], frozenset[int]]] = [(Branch(), schemas, frozenset())]
        while stack:
            branch, pending, applied_ids = stack.pop()
            if len(pending) + len(applied_ids) > _MAX_SCHEMAS_PER_BRANCH:
                raise SchemaExpansionError("It applies too many subschemas to one value.")
            if not pending:
                yield branch
            elif (schema := pending[0]) is True or id(schema) in applied_ids:
                stack.append((branch, pending[1:], applied_ids))
            elif schema is not False:
                self.charge_work(_WORK_PER_STEP + _count_entries(schema))
                branch = _intersect_branch(self.root, branch, schema)
                for conjuncts in _iterate_alternatives(self.root, schema) if branch.types else ():
                    self.charge_work(_WORK_PER_STEP + len(conjuncts))
                    stack.append((branch, conjuncts + pending[1:], applied_ids | {id(schema)}))


def _count_entries(schema: Any) -> int:
    values = schema.values() if isinstance(schema, dict) else ()
    return sum(len(value) if isinstance(value, list | dict) else 1 for value in values)


def _intersect_branch(root: Schema, branch: Branch, schema: Schema) -> Branch:
    try:
        keywords = msgspec.convert(schema, _KeywordTypes)
    except msgspec.ValidationError as error:
        raise SchemaExpansionError(str(error)) from None
    if schema is not root and not str(schema.get("$id", "#")).startswith("#"):
        raise SchemaExpansionError("A subschema has its own `$id`.")
    types = branch.types
    if "type" in schema:
        names = {keywords.type} if isinstance(keywords.type, str) else set(keywords.type)
        types &= names | {"integer"} if "number" in names else names
    if "const" in schema:
        types &= get_json_types([schema["const"]])
    if "enum" in schema:
        types &= get_json_types(keywords.enum)
    return Branch(types, branch.schemas if VALUE_KEYWORDS.isdisjoint(schema) else (*branch.schemas, schema))


def _iterate_alternatives(root: Schema, schema: Schema) -> Iterator[list[Subschema]]:
    """For each alternative of `schema`, the subschemas that then apply to the same value."""
    conjuncts = schema.get("allOf", []) + ([_resolve_reference(root, schema["$ref"])] if "$ref" in schema else [])
    any_of, one_of = schema.get("anyOf", [True]), schema.get("oneOf", [True])
    return (
        [*conjuncts, *(each for each in (first, second) if each is not True)] for first in any_of for second in one_of
    )


def _resolve_reference(root: Schema, reference: str) -> Subschema:
    start, *keys = unquote(reference).split("/")
    target: Any = root if start == "#" else None
    try:
        for key in keys:
            target = target[int(key) if isinstance(target, list) else key.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        target = None
    if not isinstance(target, dict | bool):
        raise SchemaExpansionError(f"The `$ref` {reference[:100]!r} is not a JSON pointer to a subschema.")
    return target


def embed_root(root: Schema, schema: Schema) -> Schema:
    """Makes `schema`, whose references point into `root`, self-contained."""
    copy = {keyword: value for keyword, value in root.items() if keyword not in ("$id", "$schema")}
    return _redirect_references(root, schema | {"$defs": {"root": copy}})


def _redirect_references(root: Schema, value: Any, keyword: str = "") -> Any:
    """`value` is that of `keyword` in some subschema."""
    match value, keyword:
        case _, "const" | "enum" | "default" | "examples":
            return value
        case str(), "$ref":
            _resolve_reference(root, value)
            return "#/$defs/root" + value.removeprefix("#")
        case list(), _:
            return [_redirect_references(root, item) for item in value]
        case dict(), "properties" | "patternProperties" | "$defs" | "definitions":
            return {name: _redirect_references(root, subschema) for name, subschema in value.items()}
        case dict(), _:
            return {key: _redirect_references(root, child, key) for key, child in value.items()}
    return value


def get_json_types(values: Iterable[Any]) -> set[str]:
    names = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return {names.get(type(value)) or ("integer" if value.is_integer() else "number") for value in values}
