"""Formats that crash the grammar compiler, or run it without bound."""

from shoal_router.request import Format


def build_ref_chain(length):
    """llguidance recurses along it."""
    links = ({"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{index + 1}"}}} for index in range(length))
    definitions = {f"d{index}": schema for index, schema in enumerate([*links, {"type": "string"}])}
    return Format("json", {"$defs": definitions, "$ref": "#/$defs/d0"})


def build_lark_chain(length):
    rules = "".join(f'r{index}: "a" r{index + 1}\n' for index in range(length))
    return Format("grammar", f'start: r0\n{rules}r{length}: "b"')


def build_gbnf_chain(length):
    """Converting it to Lark takes quadratic time."""
    rules = "".join(f'r{index} ::= "a" r{index + 1}\n' for index in range(length))
    return Format("grammar", f'root ::= r0\n{rules}r{length} ::= "b"')


def build_optional_chain(length):
    """It compiles quickly, but the mask after its third character takes quadratic time and memory."""
    return Format("regex", "[xy]{3}" + "a?" * length)


def build_optional_properties(count):
    return Format("json", {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(count)}})
