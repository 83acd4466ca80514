"""Writes the grammar of a tool's arguments as JSON, with the properties of each object in any order.

llguidance's own `%json` fixes the order of properties. So objects and arrays are written here, and `%json` matches the
values inside them. Both skip the same whitespace, which lets the lexer follow them side by side.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache

from llguidance import LLMatcher

from shoal_router.grammar import JSON_WHITESPACE, as_lark
from shoal_router.request import Format
from shoal_router.tools.lark import NO_MATCH, write_literal, write_regex
from shoal_router.tools.permutations import Member, write_permutation_rules
from shoal_router.tools.schema import (
    SCALAR_KEYWORDS,
    STRING_KEYWORDS,
    VALUE_KEYWORDS,
    Branch,
    Schema,
    SchemaExpander,
    SchemaExpansionError,
    Subschema,
    embed_root,
)

_MAX_RULE_COUNT = 50_000
_MAX_NESTING_DEPTH = 64
_MAX_PREFIX_ITEMS = 64
# An object or array with one of these is left to `%json`.
_DELEGATED_OBJECT_KEYWORDS = ("const", "enum", "patternProperties", "minProperties", "maxProperties")
_DELEGATED_ARRAY_KEYWORDS = ("const", "enum", "additionalItems")
# Expansion ignores these, or treats `oneOf` as `anyOf`. llguidance refuses them wherever that would be wrong.
_UNCHECKED_KEYWORD = re.compile(
    r'"(oneOf|not|if|then|else|contains|m..Contains|uniqueItems|propertyNames|dependen\w+|unevaluated\w+|\$\w+Ref)":'
)

# An escape of a surrogate must be half of a pair.
_UNICODE_ESCAPE = r"u([0-9a-cefA-CEF]H{3}|[dD][0-7]HH|[dD][89abAB]HH\\u[dD][c-fC-F]HH)".replace("H", "[0-9a-fA-F]")
_STRING = write_regex(rf'"([^"\\\x00-\x1f]|\\(["\\/bfnrt]|{_UNICODE_ESCAPE}))*"')
# With no optional escapes, which could spell a named key in a second way.
_UNNAMED_KEY = write_regex(r'"([^"\\\x00-\x1f]|\\["\\bfnrt])*"')

_validate_grammar = lru_cache(4096)(LLMatcher.validate_grammar)


def write_json_rules(schema: Schema, name: str, before: Iterable[str] = (), after: Iterable[str] = ()) -> str:
    """Defines the rule `name`: the JSON tokens `before`, a value that fits `schema`, and the JSON tokens `after`."""
    writer = JsonWriter(SchemaExpander(schema))
    try:
        value = writer.write_value([schema])
    except SchemaExpansionError:
        value = None
    if value is None:  # llguidance either enforces it in the schema's order, or says what is wrong with it.
        writer = JsonWriter(SchemaExpander(schema))
        value = writer.delegate_schema(schema)
    body = " ".join([*map(write_literal, before), value, *map(write_literal, after)])
    return write_checked_rule(schema, name, writer.write_subgrammar(body))


def write_checked_rule(schema: Schema, name: str, body: str) -> str:
    """Defines the rule `name` as `body`, such that it compiles only if the expansion of `schema` is exact."""
    if not _UNCHECKED_KEYWORD.search(json.dumps(schema)):
        return f"{name}: {body}\n"
    check = as_lark(Format("json", schema), f"{name}_check")
    return f"{name}: {body} | {NO_MATCH} {name}_check\n{check}"


def extract_schema(branch: Branch, types: Iterable[str], keywords: frozenset[str]) -> Schema:
    """The schema of the values of `types` in `branch`, as constrained by `keywords`."""
    conjuncts = ({key: value for key, value in schema.items() if key in keywords} for schema in branch.schemas)
    return {"type": sorted(types), "allOf": list(filter(None, conjuncts)) or [{}]}


def is_satisfiable(schema: Schema) -> bool:
    """For a result of `extract_schema` with no `$ref`. It is True if that fails to compile for another reason."""
    # Compiling takes a millisecond. Only a pattern can exclude every value without a second keyword.
    keywords = [keyword for conjunct in schema["allOf"] for keyword in conjunct]
    if len(keywords) < 2 and "pattern" not in keywords:
        return True
    return "Unsatisfiable" not in _validate_grammar(as_lark(Format("json", schema), "start"))


class JsonWriter:
    """Collects the rules of one subgrammar. Its methods return a Lark expression, or None if no value fits."""

    def __init__(self, expander: SchemaExpander) -> None:
        self._expander = expander
        self._rules: list[str] = []
        # By the text of a delegated schema, or by a type and the ids of a branch's schemas.
        self._rule_names: dict[object, str | None] = {}
        self._depth = 0

    def write_subgrammar(self, body: str) -> str:
        header = f'%llguidance {{"ignore_once": true}}\n%ignore {write_regex(JSON_WHITESPACE)}\nSTRING: {_STRING}'
        return f"%lark {{\n{header}\nstart: {body}\n{''.join(self._rules)}}}"

    def write_value(self, schemas: list[Subschema]) -> str | None:
        return self.write_branches(self._expander.expand_schemas(schemas))

    def write_branches(self, branches: list[Branch]) -> str | None:
        alternatives: list[str | None] = []
        for branch in branches:
            scalar_types = branch.types - {"object", "array"}
            if "string" in scalar_types and not branch.has_any_keyword(STRING_KEYWORDS):
                # Unlike `%json`, this allows every escape.
                alternatives.append("STRING")
                scalar_types -= {"string"}
            if scalar_types:
                alternatives.append(self._write_scalar(extract_schema(branch, scalar_types, SCALAR_KEYWORDS)))
            alternatives += [
                self._write_container(branch, type) for type in ("object", "array") if type in branch.types
            ]
        names = dict.fromkeys(filter(None, alternatives))
        return f"({' | '.join(names)})" if names else None

    def delegate_schema(self, schema: Schema) -> str:
        name = self._allocate_name(json.dumps(schema))
        self._rules.append(as_lark(Format("json", schema), name))
        return name

    def _allocate_name(self, key: object) -> str:
        if len(self._rule_names) > _MAX_RULE_COUNT or self._depth > _MAX_NESTING_DEPTH:
            raise SchemaExpansionError("It has too many subschemas, or they are nested too deeply.")
        name = self._rule_names[key] = f"value_{len(self._rule_names)}"
        return name

    def _write_scalar(self, schema: Schema) -> str | None:
        if (key := json.dumps(schema)) not in self._rule_names:
            self._rule_names[key] = self.delegate_schema(schema) if is_satisfiable(schema) else None
        return self._rule_names[key]

    def _write_container(self, branch: Branch, type: str) -> str | None:
        if (key := (type, *map(id, branch.schemas))) not in self._rule_names:
            # Named first, since the schema may be recursive.
            name = self._allocate_name(key)
            self._depth += 1
            rules = self._write_object(branch, name) if type == "object" else self._write_array(branch, name)
            self._depth -= 1
            self._rules.append(rules or "")
            self._rule_names[key] = rules and name
        return self._rule_names[key]

    def _write_object(self, branch: Branch, name: str) -> str | None:
        if branch.has_any_keyword(_DELEGATED_OBJECT_KEYWORDS):
            return self._delegate_container(branch, "object", name)
        keys = {key: write_literal(json.dumps(key, ensure_ascii=False)) for key in branch.named_keys}
        required: list[Member] = []
        optional: list[Member] = []
        repeatable = []
        for key, literal in keys.items():
            if value := self.write_value(branch.get_property_schemas(key)):
                (required if key in branch.required_keys else optional).append(Member(literal, f'":" {value}'))
            elif key in branch.required_keys:
                return None
        if value := self.write_value(branch.get_property_schemas(None)):
            unnamed_key = f"{_UNNAMED_KEY} & ~({' | '.join(keys.values())})" if keys else "STRING"
            repeatable.append(Member(unnamed_key, f'":" {value}'))
        rules = write_permutation_rules(f"{name}_body", required, optional, repeatable, '","', '"}"')
        return f'{name}: "{{" {name}_body\n{rules}'

    def _write_array(self, branch: Branch, name: str) -> str | None:
        prefix_length = max(map(len, branch.get_values("prefixItems")), default=0)
        has_item_list = any(isinstance(items, list) for items in branch.get_values("items"))
        if has_item_list or prefix_length > _MAX_PREFIX_ITEMS or branch.has_any_keyword(_DELEGATED_ARRAY_KEYWORDS):
            return self._delegate_container(branch, "array", name)
        min_count, max_count = branch.get_bounds("minItems", "maxItems")
        # The first item has no comma, so it is written apart even if there is no prefix.
        items = [self.write_value(branch.get_item_schemas(index)) for index in range(max(1, prefix_length) + 1)]
        if None in items:
            max_count = min(items.index(None), len(items) if max_count is None else max_count)
        if max_count is not None and min_count > max_count:
            return None
        *prefix, later_item = items
        body = ""
        if max_count is None or max_count > len(prefix):
            upper_bound = "" if max_count is None else max_count - len(prefix)
            body = f'("," {later_item}){{{max(0, min_count - len(prefix))},{upper_bound}}}'
        rules = f"{name}_{len(prefix[:max_count])}: {body}\n"
        for index, item in enumerate(prefix[:max_count]):
            body = f"{'"," ' if index else ''}{item} {name}_{index + 1}"
            rules += f"{name}_{index}: {body if index < min_count else f'({body})?'}\n"
        return f'{name}: "[" {name}_0 "]"\n{rules}'

    def _delegate_container(self, branch: Branch, type: str, name: str) -> str | None:
        schema = extract_schema(branch, [type], VALUE_KEYWORDS)
        if '"$ref"' in json.dumps(schema):
            schema = embed_root(self._expander.root, schema)
        elif not is_satisfiable(schema):
            return None
        return as_lark(Format("json", schema), name)
