"""Turns the text of a `<parameter=key>` element into JSON. Only the schema tells the string `1` from the number."""

import json
import operator
from collections.abc import Iterator
from typing import Any

import msgspec

from shoal_router.tools.schema import Branch, SchemaExpander, SchemaExpansionError, get_json_types

# Templates write these with either `tojson` or `string`.
CONSTANTS = {spell(value): value for value in (None, True, False) for spell in (json.dumps, str)}
# Validation runs on the event loop. Past this many subschemas, the rest of a value counts as valid.
_MAX_VALIDATION_STEPS = 2_000
_NUMBER_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def expand_parameter(expander: SchemaExpander, objects: list[Branch], key: str) -> list[Branch]:
    """What the parameter `key` may be in any of `objects`. It may be anything if they say nothing usable."""
    try:
        expansions = [expander.expand_schemas(branch.get_property_schemas(key)) for branch in objects]
    except SchemaExpansionError:
        expansions = []
    return [branch for branches in expansions for branch in branches] or [Branch()]


def convert_to_json(expander: SchemaExpander, branches: list[Branch], text: str) -> str:
    """The value that `text` spells, unless it can be a string and that value does not fit `branches`."""
    spelling = json.dumps(CONSTANTS[text.strip()]) if text.strip() in CONSTANTS else text
    try:
        if not any("string" in branch.types for branch in branches):
            msgspec.json.decode(spelling, type=msgspec.Raw)
            return spelling
        value = msgspec.json.decode(spelling)
        if not isinstance(value, str) and accepts_value(expander, branches, value):
            return spelling
    except (msgspec.DecodeError, RecursionError, SchemaExpansionError):
        pass
    return json.dumps(text, ensure_ascii=False)


def accepts_value(expander: SchemaExpander, branches: list[Branch], value: Any) -> bool:
    """Validates all but `pattern`, `format`, `multipleOf`, and keywords that constrain an object's keys."""
    return _accepts_value(expander, branches, value, iter(range(1, _MAX_VALIDATION_STEPS)))


def _accepts_value(expander: SchemaExpander, branches: list[Branch], value: Any, steps: Iterator[int]) -> bool:
    for branch in branches:
        if not next(steps, None):
            return True
        expander.charge_work(sum(map(len, branch.get_values("enum"))) // 16)
        if not _accepts_top_level(branch, value):
            continue
        children: Any = ()
        if isinstance(value, dict):
            children = ((branch.get_property_schemas(key), child) for key, child in value.items())
        elif isinstance(value, list):
            children = ((branch.get_item_schemas(index), child) for index, child in enumerate(value))
        if all(
            not next(steps, None) or _accepts_value(expander, expander.expand_schemas(schemas), child, steps)
            for schemas, child in children
        ):
            return True
    return False


def _accepts_top_level(branch: Branch, value: Any) -> bool:
    (type_name,) = get_json_types([value])
    choice_lists = branch.get_values("enum") + [[constant] for constant in branch.get_values("const")]
    # In Python, True equals 1.
    is_listed = all(
        any(choice == value and isinstance(choice, bool) == isinstance(value, bool) for choice in choices)
        for choices in choice_lists
    )
    if type_name not in branch.types or not is_listed:
        return False
    if type_name in ("integer", "number"):
        bounds = ((fits, bound) for keyword, fits in _NUMBER_BOUNDS.items() for bound in branch.get_values(keyword))
        return all(fits(value, bound) for fits, bound in bounds if not isinstance(bound, bool))
    if type_name in ("string", "array"):
        suffix = "Length" if type_name == "string" else "Items"
        min_size, max_size = branch.get_bounds(f"min{suffix}", f"max{suffix}")
        return min_size <= len(value) and (max_size is None or len(value) <= max_size)
    return type_name != "object" or branch.required_keys.keys() <= value.keys()
