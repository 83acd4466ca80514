"""Random tools, valid calls of them, and a chat template for each tool format that renders those calls."""

import ipaddress
import uuid
from collections.abc import Callable
from typing import NamedTuple

from shoal_router.request import Tool

_JSON_CALL = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}'
_SEPARATOR = "{{ '' if loop.last else ', ' }}"
_NEWLINE = "{{ '' if loop.last else '\n' }}"


def _write_template(before, call, after=""):
    loop = "{% for c in messages[0].tool_calls %}{% set call = c.function %}"
    return f"{before}{loop}{call}{{% endfor %}}{after}"


def _write_tagged_template(value):
    parameters = "{% for key, value in call.arguments | items %}{{ '<parameter=' ~ key ~ '>\n' }}"
    parameters += f"{{{{ {value} }}}}{{{{ '\n</parameter>\n' }}}}{{% endfor %}}"
    head = "{{ '<tool_call>\n<function=' ~ call.name ~ '>\n' }}"
    return _write_template("", f"{head}{parameters}</function>\n</tool_call>{_NEWLINE}")


_HERMES = _write_template("", f"<tool_call>\n{_JSON_CALL}}}\n</tool_call>{_NEWLINE}")
# By the name of a family in chat_models. A format has several if the templates of its models differ.
CALL_TEMPLATES = {
    "qwen3": [_HERMES],
    "tags as text": [_HERMES],
    "ernie": [_HERMES],
    "qwen3-coder": [
        _write_tagged_template("value | tojson if value is iterable and value is not string else value | string"),
        _write_tagged_template("value if value is string else value | tojson"),
    ],
    "llama3": [
        _write_template(trigger, _JSON_CALL.replace('"arguments"', '"parameters"') + "}")
        for trigger in ("", "<|python_tag|>")
    ],
    "mistral-json": [
        _write_template("[TOOL_CALLS] [", f'{_JSON_CALL}, "id": "{{{{ c.id }}}}"}}{_SEPARATOR}', "]"),
        _write_template("[TOOL_CALLS][", f"{_JSON_CALL}}}{_SEPARATOR}", "]"),
    ],
    "mistral": [
        _write_template("", f"[TOOL_CALLS]{{{{ call.name }}}}{call_id}[ARGS]{{{{ call.arguments | tojson }}}}")
        for call_id in ("", "[CALL_ID]{{ c.id }}")
    ],
    "granite": [
        f"<|tool_call|>{{{{ messages[0].tool_calls | map(attribute='function') | list | tojson({options}) }}}}"
        for options in ("", "indent=2")
    ],
    "phi4-mini": [_write_template("<|tool_call|>[", f"{_JSON_CALL}}}{_SEPARATOR}", "]<|/tool_call|>")],
    "plain": [_write_template("[", f"{_JSON_CALL}}}{_SEPARATOR}", "]")],
}

_KEYS = ["to", "body", "cc", "a", "ab", "name", "type", "$filter", "file path", "größe", 'a"b', "x/y", "if", "-i"]
_TEXT_FRAGMENTS = ["a", "Ana", " ", "\n", "\t", '"', "\\", "/", "é", "🐟", "\x01", "<b>", "</parameter", "{", "[", "]}"]
# Bare, these read as another type of value.
_AMBIGUOUS_TEXTS = ["12", "-0.5", "true", "False", "None", "null", "[1]", "{}", '"a"']
_FORMAT_SAMPLERS = {
    "date": lambda rng: rng.choice(["2024-02-29", "1999-12-31", "2030-04-30"]),
    "time": lambda rng: rng.choice(["23:59:59Z", "08:05:00.25+01:30"]),
    "date-time": lambda rng: rng.choice(["2024-02-29T00:00:00Z", "2031-10-09T13:14:15.5-07:00"]),
    "duration": lambda rng: rng.choice(["P3D", "PT1H30M", "P1Y2M3DT4S", "P2W"]),
    "email": lambda rng: rng.choice(["ana@example.com", "a.b+c@mail.example.org"]),
    "hostname": lambda rng: rng.choice(["example", "a-b.example.com"]),
    "ipv4": lambda rng: str(ipaddress.IPv4Address(rng.getrandbits(32))),
    "ipv6": lambda rng: str(ipaddress.IPv6Address(bytes(rng.choice([0, 0, 0, 171]) for _ in range(16)))),
    "uuid": lambda rng: str(uuid.UUID(int=rng.getrandbits(128))),
    "uri": lambda rng: rng.choice(["https://example.com:8/a%20b?q=1&r=/#top", "file:///tmp/a", "urn:isbn:1"]),
}
_PATTERN_EXAMPLES = {
    r"^[A-Z]{2}-\d+$": ["AB-1", "ZZ-2024"],
    r"\d\d": ["12", "room 12b\n"],
    r"^a|\.py$": ["a b", "src/x.py"],
    r"(^x$)|(^[(|)]y)": ["x", "|y z"],
}


class Generator(NamedTuple):
    schema: dict
    # From a Random to a value that fits the schema.
    sample: Callable


def generate_tools(rng, max_depth=2):
    """Tools, and a function that returns a random valid call as a name and its arguments."""
    generators = {}
    for name in rng.sample(["get", "get_weather", "files.read", "send-message", "ns:größe"], rng.randint(1, 3)):
        schemas = _SchemaGenerator(rng)
        schema, sample = schemas.generate_parameters(max_depth)
        generators[name] = Generator(schema | {"$defs": schemas.definitions}, sample)

    def sample_call():
        name = rng.choice(list(generators))
        return name, generators[name].sample(rng)

    return [Tool(name, None, generator.schema, strict=True) for name, generator in generators.items()], sample_call


def render_calls(tokenizer, template, calls):
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    message = {"role": "assistant", "tool_calls": [{"id": "a1B2c3D4e", "function": each} for each in functions]}
    return tokenizer.apply_chat_template([message], chat_template=template, tokenize=False)


def _choose_from(schema, values):
    return Generator(schema, lambda rng: rng.choice(values))


def _sample_text(rng):
    return "".join(rng.choices(_TEXT_FRAGMENTS, k=rng.randrange(6)))


class _SchemaGenerator:
    def __init__(self, rng):
        self.rng = rng
        self.definitions = {}

    def generate_parameters(self, depth):
        kinds = [self._generate_object] * 4 + [self._generate_intersection, self._generate_discriminated_union]
        return self.rng.choice(kinds)(depth)

    def _generate_value(self, depth):
        kinds = [self._generate_string, self._generate_scalar] * 3 + [self._generate_union]
        if depth:
            kinds += [self.generate_parameters, self._generate_array] * 2 + [self._generate_tree]
        schema, sample = self.rng.choice(kinds)(depth - 1)
        if self.rng.random() < 0.2:
            schema = self._define_schema(schema)
        return Generator(schema | self.rng.choice([{}, {"description": "Text.", "x-order": 1}]), sample)

    def _define_schema(self, schema):
        name = f"d{len(self.definitions)}"
        self.definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}

    def _generate_string(self, depth):
        rng, string = self.rng, {"type": "string"}
        format_name, pattern = rng.choice(list(_FORMAT_SAMPLERS)), rng.choice(list(_PATTERN_EXAMPLES))
        choices, length = [_sample_text(rng), rng.choice(_AMBIGUOUS_TEXTS), "celsius"], rng.randint(1, 20)
        return rng.choice(
            [
                Generator(string, lambda rng: _sample_text(rng) + rng.choice(["", "\x7f"])),
                _choose_from(string, _AMBIGUOUS_TEXTS),
                Generator(string | {"format": format_name}, _FORMAT_SAMPLERS[format_name]),
                _choose_from(string | {"pattern": pattern}, _PATTERN_EXAMPLES[pattern]),
                Generator(string | {"minLength": length}, lambda rng: _sample_text(rng).ljust(length, "1")),
                Generator(string | {"maxLength": length}, lambda rng: _sample_text(rng)[:length]),
                _choose_from({"enum": choices}, choices),
                _choose_from({"const": choices[0]}, choices[:1]),
            ]
        )

    def _generate_scalar(self, depth):
        return self.rng.choice(
            [
                _choose_from({"type": "boolean"}, [True, False]),
                _choose_from({"const": True}, [True]),
                _choose_from({"type": "null"}, [None]),
                _choose_from({"type": "integer"}, [0, -7, 10**20]),
                _choose_from({"type": "integer", "minimum": 3, "exclusiveMaximum": 120}, [3, 12, 119]),
                _choose_from({"type": "number"}, [0, -1.5, 2.0, 1e-07, 3e22]),
                _choose_from({"type": "number", "minimum": 0, "maximum": 1}, [0, 0.25, 1.0]),
            ]
        )

    def _generate_union(self, depth):
        strings, integers = {"type": "array", "items": {"type": "string"}}, {"type": "integer", "minimum": 10}
        return self.rng.choice(
            [
                _choose_from({}, [None, True, 3, "a b", "[INFO] a", [1, "a"], {"b": 1, "a": {}}]),
                _choose_from({"type": ["string", "null"]}, [None, "", "nullify", "12"]),
                _choose_from({"type": ["boolean", "integer", "null"]}, [None, False, 1]),
                _choose_from({"enum": ["auto", 1, None, False, "true"]}, ["auto", 1, None, False, "true"]),
                _choose_from({"anyOf": [{"type": "string"}, strings]}, ["[a]", "[1]", ["a", "b"], []]),
                _choose_from({"anyOf": [{"type": "string"}, integers]}, ["5", 15, "15 kg"]),
                _choose_from({"anyOf": [{"type": "string", "maxLength": 2}, strings]}, ["ab", ["abc", "d"]]),
                _choose_from({"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]}, [None, "2020-01-02"]),
            ]
        )

    def _generate_array(self, depth):
        rng = self.rng
        prefix = [self._generate_value(depth) for _ in range(rng.choice([0, 0, 0, 2]))]
        item, min_count, max_count = self._generate_value(depth), rng.choice([0, 0, 1, 3]), rng.choice([None, 3])
        schema = {"type": "array", "items": item.schema, "minItems": min_count, "maxItems": max_count}
        schema["prefixItems"] = [each.schema for each in prefix]

        def sample(rng):
            return [each.sample(rng) for each in (prefix + [item] * 3)[: rng.randint(min_count, 3)]]

        return Generator({keyword: value for keyword, value in schema.items() if value}, sample)

    def _generate_object(self, depth, keys=None):
        rng, is_part = self.rng, keys is not None
        properties = {key: self._generate_value(depth) for key in keys or rng.sample(_KEYS, rng.randrange(5))}
        required = [key for key in properties if rng.random() < 0.4]
        schema = {"type": "object", "properties": {key: each.schema for key, each in properties.items()}}
        schema["required"] = required
        if not is_part and rng.random() < 0.2:
            properties["extra key"] = self._generate_value(0)
            schema["additionalProperties"] = properties["extra key"].schema

        def sample(rng):
            shuffled = rng.sample(list(properties), len(properties))
            return {key: properties[key].sample(rng) for key in shuffled if key in required or rng.random() < 0.7}

        return Generator(schema, sample)

    def _generate_intersection(self, depth):
        keys = self.rng.sample(_KEYS, 4)
        first, second = self._generate_object(depth, keys[:2]), self._generate_object(depth, keys[2:])
        schema = {"allOf": [self._define_schema(first.schema), second.schema]}
        return Generator(schema, lambda rng: _shuffle_keys(rng, first.sample(rng) | second.sample(rng)))

    def _generate_discriminated_union(self, depth):
        keys = self.rng.sample(_KEYS, 4)
        variants = {"cat": self._generate_object(depth, keys[:2]), "dog": self._generate_object(depth, keys[2:])}
        for kind, (schema, _) in variants.items():
            schema["properties"]["kind"] = {"const": kind}
            schema["required"] = [*schema["required"], "kind"]
            schema["additionalProperties"] = False

        def sample(rng):
            kind = rng.choice(list(variants))
            return _shuffle_keys(rng, variants[kind].sample(rng) | {"kind": kind})

        keyword = self.rng.choice(["anyOf", "oneOf"])
        return Generator({keyword: [each.schema for each in variants.values()]}, sample)

    def _generate_tree(self, depth):
        node = {"type": "object", "required": ["label"]}
        reference = self._define_schema(node)
        node["properties"] = {"children": {"type": "array", "items": reference}, "label": {"type": "integer"}}

        def sample(rng, height=2):
            children = [sample(rng, height - 1) for _ in range(rng.randrange(height + 1))]
            return _shuffle_keys(rng, {"label": height, "children": children})

        return Generator(reference, sample)


def _shuffle_keys(rng, values):
    return dict(rng.sample(list(values.items()), len(values)))
