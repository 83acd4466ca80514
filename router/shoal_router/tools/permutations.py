"""Lark rules for the members of an object in any order, in a size that is linear in their number.

A rule's 64-bit parameter records which members have been written. No grammar of polynomial size can do that for any
number of members, so those past the 64th are constrained in other ways: see `write_permutation_rules`.
"""

from collections import defaultdict
from typing import NamedTuple

_PARAMETER_BITS = 64
# With more required members than bits, the bits from this one up are a counter.
_COUNTER_START_BIT = 48


class Member(NamedTuple):
    # A terminal expression.
    key: str
    # A rule expression, for what follows the key.
    value: str


def write_permutation_rules(
    name: str, required: list[Member], optional: list[Member], repeatable: list[Member], separator: str, end: str
) -> str:
    """Defines the rule `name`: every required member and any of the others, each at most once, and then `end`.

    An optional member that gets no bit may be repeated, since a fixed order would make the model omit it. Required
    members that get no bit keep their relative order, which cannot make it omit one.
    """
    ordered = required[_COUNTER_START_BIT:] if len(required) > _PARAMETER_BITS else []
    tracked = required[:_COUNTER_START_BIT] if ordered else (required + optional)[:_PARAMETER_BITS]
    untracked = optional[max(0, len(tracked) - len(required)) :] + repeatable
    if not tracked and not untracked:
        return f"{name}: {end}\n"

    counter = f"[{_COUNTER_START_BIT}:{_PARAMETER_BITS}]"
    rest, member = f"{name}_rest", f"{name}_member"
    alternatives = [
        *(f"{key} {value} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, (key, value) in enumerate(tracked)),
        *(f"{key} {value} {rest}::incr({counter}) %if eq({counter}, {n})" for n, (key, value) in enumerate(ordered)),
    ]
    # One terminal for all keys with the same value keeps the parser's rows small.
    keys_by_value = defaultdict(list)
    for key, value in untracked:
        keys_by_value[value].append(key)
    rules = []
    for index, (value, keys) in enumerate(keys_by_value.items()):
        rules.append(f"{name.upper()}_KEYS_{index}: {' | '.join(keys)}")
        alternatives.append(f"{name.upper()}_KEYS_{index} {value} {rest}::_")

    is_full = f"is_ones([0:{len(tracked)}])"
    is_complete = f"is_ones([0:{len(required)}])" if required else "true"
    if ordered:
        is_complete = is_full = f"and({is_full}, eq({counter}, {len(ordered)}))"
    can_continue = "true" if untracked else f"not({is_full})"
    rules += [
        f"{name}: {member}::0" + ("" if required else f" | {end}"),
        f"{member}::_: {' | '.join(alternatives)}",
        f"{rest}::_: {end} %if {is_complete} | {separator} {member}::_ %if {can_continue}",
    ]
    return "\n".join(rules) + "\n"
