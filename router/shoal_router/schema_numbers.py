"""llguidance rounds each number of a JSON Schema to a float, which would let a wrong integer through."""

import math
from typing import Any

from shoal_proto.errors import InvalidRequestError

# The last float before the end of the 64-bit integers, which llguidance cannot take as a bound.
_MAX_BOUND = 2**63 - 1024
# The direction in which each bound allows fewer values.
_BOUND_SIGNS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
# Their keys are names, and not keywords.
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")


def round_schema_numbers(schema: Any) -> Any:
    """Rounds each bound inwards to a float. Raises InvalidRequestError for a number that cannot be enforced."""
    if isinstance(schema, list):
        return [round_schema_numbers(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rounded = {}
    for keyword, value in schema.items():
        if keyword in ("const", "enum"):
            _check_integers(value)
        elif keyword in _BOUND_SIGNS and type(value) in (int, float):
            value = _round_bound(keyword, value, is_integer=schema.get("type") not in ("number", ["number"]))
        elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
            value = {name: round_schema_numbers(subschema) for name, subschema in value.items()}
        elif keyword not in ("default", "examples"):
            value = round_schema_numbers(value)
        rounded[keyword] = value
    return rounded


def _round_bound(keyword: str, bound: float, is_integer: bool) -> float:
    sign = _BOUND_SIGNS[keyword]
    if sign * bound > _MAX_BOUND:
        if is_integer:
            raise InvalidRequestError(f"The `{keyword}` {bound} is outside the range of 64-bit integers.")
        return bound
    if isinstance(bound, float):
        return bound
    minimum = max(sign * bound, -_MAX_BOUND)
    return sign * int(float(minimum) if float(minimum) >= minimum else math.nextafter(minimum, math.inf))


def _check_integers(value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_integers(item)
    elif isinstance(value, int | float) and (abs(value) > _MAX_BOUND or float(value) != value):
        raise InvalidRequestError(f"The integer {value} is too large to enforce exactly. Make it a string.")
