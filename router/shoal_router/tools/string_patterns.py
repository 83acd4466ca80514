"""JSON Schema's `format` and `pattern`, as patterns of a whole string. llguidance applies them only to quoted ones."""

import regex

_MAX_GROUP_DEPTH = 32
# An escape, a character class, a group, or one character.
_PATTERN_ATOM = regex.compile(r"(?s)\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\((?:(?!\))(?R))*+\)|.")
_GROUP_PARTS = regex.compile(r"(?s)(\((?:\?[a-z]*:|\?P?<\w+>|(?!\?)))(.*)\)")
_LEADING_FLAGS = regex.compile(r"(?:\(\?[a-z]+\))?")

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_HOUR_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_MINUTE}:([0-5][0-9]|60)(\.[0-9]+)?([Zz]|[+-]{_HOUR_MINUTE})"


def _write_duration_units(first: str, second: str, third: str) -> str:
    """RFC 3339 allows any consecutive run of the three units."""
    return f"(([0-9]+{first})?[0-9]+{second}([0-9]+{third})?|[0-9]+[{first}{third}])"


_DURATION_TIME = "T" + _write_duration_units(*"HMS")
_DURATION = f"P({_write_duration_units(*'YMD')}({_DURATION_TIME})?|{_DURATION_TIME}|[0-9]+W)"

_HEX = "[0-9A-Fa-f]"
_OCTET = "([1-9]?[0-9]|1[0-9][0-9]|2[0-4][0-9]|25[0-5])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = f"{_HEX}{{1,4}}"


def _write_ipv6_ending(max_group_count: int) -> str:
    """What may follow `::`. An IPv4 address counts as two groups."""
    endings = [f"({_GROUP}:){{0,{max_group_count - size}}}{last}" for size, last in [(1, _GROUP), (2, _IPV4)]]
    return f"({'|'.join(endings[:max_group_count])})?" if max_group_count else ""


_IPV6 = "|".join(
    [
        f"({_GROUP}:){{6}}({_GROUP}:{_GROUP}|{_IPV4})",
        f"::{_write_ipv6_ending(7)}",
        *(f"({_GROUP}:){{{count}}}:{_write_ipv6_ending(7 - count)}" for count in range(1, 8)),
    ]
)
_LABEL = "[0-9A-Za-z]([0-9A-Za-z-]{0,61}[0-9A-Za-z])?"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX_ATOM = r"[0-9A-Za-z!#$%&'*+/=?^_`{|}~-]+"


def _write_uri_text(delimiters: str) -> str:
    return f"([0-9A-Za-z._~!$&'()*+,;={delimiters}-]|%{_HEX}{_HEX})"


_AUTHORITY = rf"({_write_uri_text(':')}*@)?(\[({_IPV6})\]|{_write_uri_text('')}*)(:[0-9]*)?"
_PATH = f"{_write_uri_text(':@/')}*"
_QUERY = f"{_write_uri_text(':@/?')}*"
_HIERARCHY = f"//{_AUTHORITY}(/{_PATH})?|/?({_write_uri_text(':@')}{_PATH})?"
_URI = rf"[A-Za-z][0-9A-Za-z+.-]*:({_HIERARCHY})(\?{_QUERY})?(#{_QUERY})?"

FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": _DURATION,
    "email": rf"{_MAILBOX_ATOM}(\.{_MAILBOX_ATOM})*@({_HOSTNAME}|\[{_IPV4}\])",
    "hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _URI,
}


def convert_search_pattern(pattern: str) -> str:
    """From a pattern that may match anywhere in a string, unless anchored, to one that matches the whole string."""
    flags = _LEADING_FLAGS.match(pattern)[0]
    return flags + _remove_anchor(_remove_anchor(pattern.removeprefix(flags), "^"), "$")


def _remove_anchor(pattern: str, anchor: str, depth: int = 0) -> str:
    """Each alternative loses `anchor`, or else allows any text on that side."""
    alternatives: list[list[str]] = [[]]
    for atom in _PATTERN_ATOM.findall(pattern):
        if atom == "|":
            alternatives.append([])
        else:
            alternatives[-1].append(atom)
    index = 0 if anchor == "^" else -1
    for atoms in alternatives:
        group = _GROUP_PARTS.fullmatch(atoms[index]) if atoms else None
        is_repeated = index == 0 and len(atoms) > 1 and atoms[1] in "*+?{"
        if atoms and atoms[index] == anchor:
            del atoms[index]
        elif group and not is_repeated and depth < _MAX_GROUP_DEPTH:
            atoms[index] = f"{group[1]}{_remove_anchor(group[2], anchor, depth + 1)})"
        else:
            atoms.insert(0 if index == 0 else len(atoms), "(?s:.*)")
    return "|".join(map("".join, alternatives))
