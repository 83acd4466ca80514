"""Writes the grammar of a tool's arguments as `<parameter=key>` elements, in any order.

Templates write a string bare, an object or array as JSON, and other values as either JSON or Python spells them.
"""

import re

from llguidance import regex_to_lark

from shoal_router.tools.formats import PARAMETER_CLOSE, PARAMETER_OPEN
from shoal_router.tools.json_grammar import JsonWriter, extract_schema, is_satisfiable, write_checked_rule
from shoal_router.tools.lark import ANY_TEXT, NO_MATCH, write_literal, write_regex
from shoal_router.tools.markup import GAP, PARAMETER_KEY
from shoal_router.tools.permutations import Member, write_permutation_rules
from shoal_router.tools.schema import STRING_KEYWORDS, Branch, SchemaExpander, SchemaExpansionError
from shoal_router.tools.string_patterns import FORMAT_PATTERNS, convert_search_pattern
from shoal_router.tools.tagged_values import CONSTANTS, accepts_value

_CLOSE = write_literal(PARAMETER_CLOSE)


def write_tagged_rules(expander: SchemaExpander, objects: list[Branch], name: str) -> str:
    """Defines the rule `name`: the properties of any one of `objects`."""
    writer = _TaggedWriter(expander, name)
    alternatives = [writer.write_object(branch, f"{name}_object_{index}") for index, branch in enumerate(objects)]
    if not any(alternatives):
        raise SchemaExpansionError("No arguments fit it.")
    return write_checked_rule(expander.root, name, " | ".join(filter(None, alternatives))) + "".join(writer.rules)


class _TaggedWriter:
    """Its methods return a Lark expression, or None if no value fits."""

    def __init__(self, expander: SchemaExpander, prefix: str) -> None:
        self.rules: list[str] = []
        self._expander = expander
        self._prefix = prefix
        self._names_by_body: dict[str, str] = {}

    def write_object(self, branch: Branch, name: str) -> str | None:
        keys = {key: _write_open_tag(re.escape(key)) for key in branch.named_keys}
        required: list[Member] = []
        optional: list[Member] = []
        repeatable = []
        for key, open_tag in keys.items():
            if value := self._write_value(branch, key):
                (required if key in branch.required_keys else optional).append(Member(open_tag, value))
            elif key in branch.required_keys:
                return None
        if value := self._write_value(branch, None):
            named_tags = " | ".join(keys.values()) or NO_MATCH
            repeatable.append(Member(f"{_write_open_tag(PARAMETER_KEY)} & ~({named_tags})", value))
        self.rules.append(write_permutation_rules(name, required, optional, repeatable, "", '""'))
        return name

    def _write_value(self, parent: Branch, key: str | None) -> str | None:
        """Up to and including the closing tag."""
        branches = self._expander.expand_schemas(parent.get_property_schemas(key))
        string_branches = [branch for branch in branches if "string" in branch.types]
        if not all(branch.has_any_keyword(STRING_KEYWORDS) for branch in string_branches):
            # Any other value is also spelled as some string.
            return self._define_rule(f"{ANY_TEXT} {_CLOSE}", "[lazy]")

        texts = [text for branch in string_branches if (text := _write_string(branch))]
        if texts and any(branch.types & {"object", "array"} for branch in branches):
            # The lexer would take the start of an object or array for that of a string, and could not go back.
            texts = [f"({' | '.join(texts)}) & ~(/[\\[{{]/ {ANY_TEXT})"]
        for spelling, constant in CONSTANTS.items():
            if accepts_value(self._expander, branches, constant):
                texts.append(write_literal(spelling))
        alternatives = [self._define_rule(f"({' | '.join(texts)}) {_CLOSE}", "[lazy]")] if texts else []

        writer = JsonWriter(self._expander)
        others = [Branch(branch.types - {"string", "boolean", "null"}, branch.schemas) for branch in branches]
        if value := writer.write_branches(others):
            alternatives.append(self._define_rule(f"{writer.write_subgrammar(value)} {_CLOSE}"))
        return f"({' | '.join(alternatives)})" if alternatives else None

    def _define_rule(self, body: str, options: str = "") -> str:
        if body not in self._names_by_body:
            name = self._names_by_body[body] = f"{self._prefix}_value_{len(self._names_by_body)}"
            self.rules.append(f"{name}{options}: {body}\n")
        return self._names_by_body[body]


def _write_open_tag(key_pattern: str) -> str:
    return write_regex(GAP + PARAMETER_OPEN.format(key_pattern).replace("\n", r"\n"))


def _write_string(branch: Branch) -> str | None:
    """A terminal expression for the bare strings of `branch`. An unknown `format` is only an annotation."""
    if not is_satisfiable(extract_schema(branch, ["string"], STRING_KEYWORDS)):
        return None
    conjuncts = [f"/{regex_to_lark(convert_search_pattern(each), 'dw')}/" for each in branch.get_values("pattern")]
    conjuncts += [write_regex(FORMAT_PATTERNS[name]) for name in branch.get_values("format") if name in FORMAT_PATTERNS]
    if branch.has_any_keyword(["minLength", "maxLength"]):
        min_length, max_length = branch.get_bounds("minLength", "maxLength")
        conjuncts.append(f"/(?s:.{{{min_length},{'' if max_length is None else max_length}}})/")
    for choices in branch.get_values("enum") + [[value] for value in branch.get_values("const")]:
        if not (texts := [choice for choice in choices if isinstance(choice, str) and PARAMETER_CLOSE not in choice]):
            return None
        conjuncts.append(f"({' | '.join(map(write_literal, texts))})")
    # The parser ends the value at the first closing tag.
    return " & ".join([*(conjuncts or [ANY_TEXT]), f"~({ANY_TEXT} {_CLOSE} {ANY_TEXT})"])
