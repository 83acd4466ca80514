"""Tells a row's request fields from the user's own data, so that no option is silently dropped.

The server ignores a field that its route does not know. This module refuses those that were meant as options.
"""

import re
from typing import Any

from shoal.options import Options

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
EMBEDDINGS = "/v1/embeddings"

# What each route applies or refuses by name, where the name is unlikely to be a column of the user's.
_GENERATION_FIELDS = {
    *Options.__annotations__.keys() - {"json_schema", "regex", "choice", "truncate", "logprobs", "top_logprobs"},
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    *("truncate_prompt_tokens", "truncation_side", "include_stop_str_in_output", "skip_special_tokens", "min_tokens"),
    *("return_token_ids", "return_tokens_as_token_ids", "bad_words", "allowed_token_ids", "length_penalty"),
    *("use_beam_search", "chat_template", "thinking_token_budget", "tools"),
}
_CHOICE_FIELDS = {"logprobs", "best_of", "max_completion_tokens", "add_special_tokens"}
_CONVERSATION_FIELDS = {
    *("tool_choice", "parallel_tool_calls", "reasoning", "include_reasoning", "chat_template_kwargs"),
    *("top_logprobs", "moderation"),
}
ROUTE_FIELDS = {
    CHAT: {
        *_GENERATION_FIELDS | _CHOICE_FIELDS | _CONVERSATION_FIELDS,
        *("functions", "function_call", "tool_prompt", "reasoning_effort", "thinking", "enable_thinking"),
        *("add_generation_prompt", "continue_final_message", "web_search_options"),
    },
    COMPLETIONS: _GENERATION_FIELDS | _CHOICE_FIELDS,
    RESPONSES: {
        *_GENERATION_FIELDS | _CONVERSATION_FIELDS,
        *("max_output_tokens", "instructions", "text", "previous_response_id", "context_management", "truncation"),
    },
    EMBEDDINGS: {"truncate", "truncate_prompt_tokens", "truncation_side", "add_special_tokens", "encoding_format"}
    | {"prompt_name", "chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"},
}
# The names that an option has in other APIs and libraries, and in the Python client.
_ALIASES = {
    "max_tokens": (
        *("max_new_tokens", "max_output_tokens", "max_completion_tokens", "n_predict", "num_predict"),
        *("max_gen_len", "max_gen_toks", "max_tokens_to_sample"),
    ),
    "min_tokens": ("min_new_tokens",),
    "n": ("num_return_sequences",),
    "stop": ("stop_sequences", "stop_strings"),
    "temperature": ("do_sample",),
    "top_logprobs": ("top_n_tokens",),
    "response_format": ("json_schema", "guided_decoding", "output_config", "output_format", "text"),
    "guided_regex": ("regex",),
    "guided_choice": ("choice",),
    "truncate_prompt_tokens": ("truncate", "truncation"),
    "thinking": ("thinks",),
    "thinking_token_budget": ("max_thinking_tokens",),
    "use_beam_search": ("num_beams",),
    "logit_bias": ("suppress_tokens", "bad_words_ids", "sequence_bias"),
}
_SYSTEM_PROMPTS = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_UNSUPPORTED = ("return_full_text", "decoder_input_details", "mcp_servers", "no_repeat_ngram_size", "penalty_alpha")
# Objects in which other tools nest their options.
_CONTAINERS = (
    *("sampling_params", "sampling_parameters", "parameters", "extra_body", "generation_config"),
    *("generation_kwargs", "generate_kwargs", "gen_kwargs", "model_kwargs", "inference_config"),
)
# These are common names for data too, so they count only if they hold an option.
_AMBIGUOUS_CONTAINER = re.compile(
    r"(model|llm|inference|decoding|sampling|gen|generate|generation|completion|request|body)?"
    r"(params|parameters|options|config|settings|args|kwargs)?"
)
# Likewise, these count unless they hold a text or a list.
_AMBIGUOUS_FIELDS = ("reasoning", "thinking", "text", "output_format", "moderation")


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


_REPLACEMENTS = {alias: name for name, aliases in _ALIASES.items() for alias in aliases}
_OPTIONS = {*_REPLACEMENTS, *_SYSTEM_PROMPTS, *_UNSUPPORTED}.union(*ROUTE_FIELDS.values())
_KNOWN_NAMES = {_normalize_name(name): name for name in (*_OPTIONS, *_CONTAINERS)}


def prepare_body(path: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The request body for `path`. Raises a ValueError that names a field which the route would ignore."""
    body = _drop_nulls(fields)
    if not isinstance(extra_body := body.pop("extra_body", None) or {}, dict):
        raise ValueError("`extra_body` must be a JSON object.")
    body |= _drop_nulls(extra_body)
    if path == CHAT and isinstance(body.get("messages"), list) and (system := body.pop("system", None)):
        if not isinstance(system, str | list):
            raise ValueError("`system` must be a text, or a list of text parts.")
        body["messages"] = [{"role": "system", "content": system}, *body["messages"]]
    for name, value in body.items():
        if name not in ROUTE_FIELDS[path] and (option := _identify_option(name, value)):
            _check_misplaced_option(path, body, name, option)
    return body


def check_envelope(fields: dict[str, Any]) -> None:
    """For the fields around the `body` of a row in OpenAI's batch format."""
    for name, value in fields.items():
        if name != "body" and _identify_option(name, value):
            raise ValueError(f"`{name}` is not a field of the row. Request fields go in `body`.")


def check_spelling(fields: dict[str, Any], expected_names: tuple[str, ...]) -> None:
    for name in _drop_nulls(fields):
        if (expected := _normalize_name(name)) in expected_names and fields.get(expected) is None:
            raise ValueError(f"`{name}` is not a field. Write `{expected}`.")


def _identify_option(name: str, value: Any) -> str | None:
    """The known name of which `name` is a spelling, unless the field is empty or holds the user's own data."""
    option = _KNOWN_NAMES.get(normalized_name := _normalize_name(name))
    if value in (None, "", [], {}):
        return None
    if option is None and isinstance(value, dict) and _AMBIGUOUS_CONTAINER.fullmatch(normalized_name):
        inner_names = (_KNOWN_NAMES.get(_normalize_name(key)) for key in value)
        return name if any(inner in _OPTIONS and inner not in _AMBIGUOUS_FIELDS for inner in inner_names) else None
    return None if option in _AMBIGUOUS_FIELDS and isinstance(value, str | list) else option


def _check_misplaced_option(path: str, body: dict[str, Any], name: str, option: str) -> None:
    if option not in _OPTIONS:
        raise ValueError(f"`{name}` is not a field. Write the options that it holds as fields of the request.")
    if option in _SYSTEM_PROMPTS and path != EMBEDDINGS:
        replacement = {CHAT: "`system`", COMPLETIONS: "`messages`, with a `system`", RESPONSES: "`instructions`"}[path]
        raise ValueError(f"`{name}` is not a field of {path}. Write {replacement}.")
    expected = option if option in ROUTE_FIELDS[path] else _REPLACEMENTS.get(option)
    if expected not in ROUTE_FIELDS[path]:
        hint = (
            " It needs `messages` in place of `prompt`." if path == COMPLETIONS and option in ROUTE_FIELDS[CHAT] else ""
        )
        raise ValueError(f"`{name}` is not a field of {path}.{hint}")
    value = body.get(str(expected))
    if option == "do_sample" and value is not None:
        if body[name] != bool(value):
            raise ValueError(f"`{name}` contradicts `temperature`, where 0 is greedy. Remove `{name}`.")
    elif value != body[name]:
        raise ValueError(f"`{name}` is not a field. Write `{expected}`.")


def _drop_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
