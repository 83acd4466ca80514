"""Walks a client's request type, and classifies each field by its effect on the server."""

import dataclasses
import os
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, Required

import typing_extensions

# Suffixes of field paths, by the reason that they have no effect. `<tag>` is a variant of a union.
NO_EFFECT = {
    "one model is served": ["model", "fallbacks", "fallback_credit_token"],
    "accounts, billing and routing": [
        *("user", "safety_identifier", "metadata", "store", "service_tier", "access_programs", "storage_routing"),
        *("billing_policy", "inference_geo", "diagnostics", "session_id"),
    ],
    "sent as headers": ["betas", "user_profile_id", "workspace_id"],
    "only speed or chunking": [
        *("prediction", "speed", "priority", "stream_interval", "include_obfuscation", "eager_input_streaming"),
        "guided_decoding_backend",
    ],
    "the prefix cache is automatic": [
        *("cache_control", "prompt_cache_key", "prompt_cache_retention", "prompt_cache_breakpoint"),
        *("prompt_cache_options.mode", "prompt_cache_options.ttl", "prompt_cache_options.comparison_response_id"),
    ],
    "a hint for the vendor's own models": ["verbosity", "phase", "output_schema", "block_binding"],
    "reasoning is returned in full": ["reasoning.summary", "reasoning.generate_summary", "reasoning.context"],
    "images are neither reduced nor compressed": ["detail", "context_compression"],
    "huggingface_hub has one type for all parts": ["<image_url>.text"],
    "every tool is shown, and there are no hosted ones": ["defer_loading", "max_tool_calls", "include"],
    "a schema is always enforced, and is not shown": [
        *(f"json_schema.{name}" for name in ("name", "description", "strict")),
        *(f"format<json_schema>.{name}" for name in ("name", "description", "strict")),
    ],
    "a record about an earlier turn, which no chat template shows": [
        *("annotations", "<output_text>.logprobs", "<text>.citations", "caller", "encrypted_content"),
        "<redacted_thinking>.data",
        *(f"<{item}>.id" for item in ("assistant", "function_call", "function_call_output", "reasoning")),
        *("<function_call>.async", "tool_calls<function>.function.description"),
    ],
    "read only where the reasoning's text is absent": ["<thinking>.signature", "<reasoning>.summary"],
    "only for vLLM's render routes and its routed-expert output": [
        *("mm_payload", "return_mm_kwargs", "return_token_offsets", "routed_experts_prompt_start"),
    ],
    "special tokens are left out of the text": ["spaces_between_special_tokens"],
    "a token's text is always returned": ["return_token_strs"],
}
NO_EFFECT_SUFFIXES = [suffix for suffixes in NO_EFFECT.values() for suffix in suffixes]

_SCALAR_SAMPLES = {bool: [True, False], int: [2, 3], float: [0.5, 0.25], str: ["alpha", "beta"], type(None): []}
_OBJECT_SAMPLES = [{"type": "object", "title": title} for title in ("alpha", "beta")]
# For fields whose type allows more than is valid. The key is the field's name and its type, or its elements' type.
_FIELD_SAMPLES = {
    ("logit_bias", dict): [{"7": 1}],
    ("logit_bias", list): [[0.5]],
    ("role", str): ["user", "system"],
    ("type", str): ["function"],
    ("tools", dict): [{"type": "function", "name": name, "function": {"name": name}} for name in ("alpha", "beta")],
}
# The SDKs mark these as optional, but an object's other fields have no effect without them.
_ESSENTIAL_FIELDS = ("content", "image_url", "call_id", "schema")


class Refusal(NamedTuple):
    message: str


class Variant(NamedTuple):
    """One value of a field. For an object, `value` has only the required fields of `object_type`."""

    value: Any
    object_type: type | None = None
    # Puts the value into the lists that enclose it in the field.
    wrap: Callable[[Any], Any] = lambda value: value


@cache
def get_fields(object_type):
    """Maps each name to its annotation, and to whether it is required."""
    hints = typing_extensions.get_type_hints(object_type)
    if dataclasses.is_dataclass(object_type):
        return {f.name: (hints[f.name], f.default is dataclasses.MISSING) for f in dataclasses.fields(object_type)}
    # With postponed annotations, `__required_keys__` does not see Required[...].
    qualified = typing_extensions.get_type_hints(object_type, include_extras=True)
    return {name: (hint, typing.get_origin(qualified[name]) is Required) for name, hint in hints.items()}


def list_variants(annotation, name):
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if (name, origin) in _FIELD_SAMPLES:
        return list(map(Variant, _FIELD_SAMPLES[name, origin]))
    if hasattr(annotation, "__value__"):
        return list_variants(annotation.__value__, name)
    if origin in (typing.Union, types.UnionType):
        return [variant for argument in arguments for variant in list_variants(argument, name)]
    if origin is Literal:
        return list(map(Variant, sorted(arguments)))
    if typing_extensions.is_typeddict(origin) or dataclasses.is_dataclass(origin):
        first_variants = {
            field: list_variants(hint, field)[0]
            for field, (hint, is_required) in get_fields(origin).items()
            if is_required or field in _ESSENTIAL_FIELDS
        }
        return [Variant({field: each.wrap(each.value) for field, each in first_variants.items()}, origin)]
    if origin in (typing.IO, os.PathLike) or hasattr(origin, "model_fields"):
        return []  # The SDK serializes files and response objects to one of the union's other variants.
    if origin in _SCALAR_SAMPLES:
        return list(map(Variant, _SCALAR_SAMPLES[origin]))
    if origin in (object, Any) or issubclass(origin, Mapping):
        return list(map(Variant, _OBJECT_SAMPLES))
    assert issubclass(origin, Iterable) or origin.__name__ == "SequenceNotStr", annotation
    return [
        element._replace(wrap=lambda value, element=element: [element.wrap(value)])
        for element in list_variants(arguments[0], name)
    ]


class FieldAudit:
    """`endpoint.compare(body, baseline)` gives a Refusal, or whether `body` has another result than `baseline`.

    `results` maps each field's path to `applied`, `refused`, `no effect` or `IGNORED`. The path of a refused variant
    of a union ends with its tag. The fields below a refused or `no effect` path are not visited.
    """

    def __init__(self, endpoint, no_effect_suffixes):
        self.results = {}
        self._endpoint = endpoint
        self._no_effect_suffixes = tuple(suffix if suffix[0] == "<" else f".{suffix}" for suffix in no_effect_suffixes)

    def check_request_type(self, request_type):
        for name, (annotation, _) in get_fields(request_type).items():
            self._check_top_level_field(name, list_variants(annotation, name))

    def check_samples(self, samples):
        """`samples` maps a path such as `a.b` to a value that differs from the field's default."""
        for path, value in samples.items():
            name, _, child = path.partition(".")
            if child:
                self._check_field(f".{path}", [Variant(value)], {}, self._make_builder(name))
            else:
                self._check_top_level_field(name, [Variant(value)])

    def _make_builder(self, name):
        return lambda value: self._endpoint.build_body(name, {name: value})

    def _check_top_level_field(self, name, variants):
        self._check_field(f".{name}", variants, {}, lambda fields: self._endpoint.build_body(name, fields))

    def _check_field(self, path, variants, parent, build_body):
        """`build_body` makes a whole request from `parent`, the object that holds the field."""
        *_, parent_name, name = re.sub("<.*?>", "", path).split(".")
        if (name in parent or name == "type") and len(variants) == 1 and not variants[0].object_type:
            return  # A tag, which was checked with its object.
        is_listed = path.endswith(self._no_effect_suffixes)
        outcomes = []
        for variant in variants:

            def build_with(value, wrap=variant.wrap):
                return build_body(parent | {name: wrap(value)})

            value, outcome = self._find_accepted_value(variant, build_with, build_body(parent))
            tag = _get_tag(variant)
            variant_path = f"{path}<{tag}>" if tag else path
            if isinstance(outcome, Refusal):
                # An empty object may be accepted where any field in it is refused under the object's name.
                names = [name, tag or name, parent_name if parent_name and (not parent or name == "type") else name]
                assert any(each in outcome.message for each in names), (variant_path, outcome)
                self.results[variant_path] = "refused"
            elif (
                variant.object_type and not is_listed and (fields := get_fields(variant.object_type)).keys() != {"type"}
            ):
                for child, (annotation, _) in fields.items():
                    child_variants = list_variants(annotation, child)
                    self._check_field(f"{variant_path}.{child}", child_variants, value, build_with)
            else:
                outcomes.append(outcome)
        # One value among several may be the default.
        if outcomes.count(False) > (len(variants) > 1):
            self.results[path] = "no effect" if is_listed else "IGNORED"
        elif any(outcomes):
            self.results[path] = "applied"

    def _find_accepted_value(self, variant, build_with, baseline):
        """An object is refused only if no other value of one of its required fields is accepted either."""
        candidates = [variant.value]
        if variant.object_type:
            fields = get_fields(variant.object_type)
            for name in variant.value:
                others = list_variants(fields[name][0], name)[1:]
                candidates += [variant.value | {name: other.wrap(other.value)} for other in others]
        outcomes = []
        for value in candidates:
            outcomes.append(self._endpoint.compare(build_with(value), baseline))
            if not isinstance(outcomes[-1], Refusal):
                return value, outcomes[-1]
        return variant.value, outcomes[0]


def _get_tag(variant):
    if not variant.object_type:
        return None
    type_variants = list_variants(get_fields(variant.object_type).get("type", (type(None),))[0], "type")
    return variant.value.get("role") or (type_variants[0].value if type_variants else None)
