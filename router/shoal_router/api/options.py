"""The fields that several APIs share, and what each means in a Request."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from shoal_proto.sampling import SamplingOptions
from shoal_router.api.errors import refusal
from shoal_router.api.formats import StructuredOutputs, TypedFormat, typed_format
from shoal_router.api.refused import Refused, RefusedIfSet, refuse_unsupported
from shoal_router.request import Dialect, Format

# The length limit keeps a stream small, since each of its events repeats the id.
RequestId = Annotated[str, Meta(max_length=256, description="The response's `id` is a prefix and this value.")]


def given(source: object, *fields: str) -> dict[str, Any]:
    """The fields that a client set. Clients send null for the rest, or leave them out."""
    return {field: value for field in fields if (value := getattr(source, field)) is not None}


class Options(SamplingOptions, kw_only=True):
    """What every route under /v1 takes. Most are other servers' extensions, under the names that they have there."""

    # An API's own name for `max_tokens` or `stop`, which wins if both are given.
    synonyms: ClassVar[dict[str, str]] = {}

    model: Annotated[str | None, Meta(description="Any name, or none: one model is served.")] = None
    stream: bool | None = None
    max_tokens: int | None = None
    stop: str | list[str] | None = None
    # TGI's own client types it as a list, which names no token ids.
    logit_bias: dict[int, float] | list[float] | None = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: Annotated[str | None, Meta(description="Share cached prefixes only within this salt.")] = None

    response_format: TypedFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    grammar: TypedFormat | str | None = None

    # TGI's.
    adapter_id: Refused = None
    watermark: Refused = None
    # vLLM's.
    allowed_token_ids: Refused = None
    bad_words: Refused = None
    chat_template: Refused = None
    documents: Refused = None
    ec_transfer_params: Refused = None
    guided_whitespace_pattern: Refused = None
    kv_transfer_params: Refused = None
    length_penalty: Refused = 1
    logits_processors: Refused = None
    logprob_token_ids: Refused = None
    media_io_kwargs: Refused = None
    min_tokens: Refused = None
    mm_processor_kwargs: Refused = None
    prompt_embeds: Refused = None
    prompt_logprobs: RefusedIfSet = None
    repetition_detection: Refused = None
    return_prompt_text: Refused = None
    return_weight_versions: Refused = None
    skip_special_tokens: Refused = True
    structural_tag: Refused = None
    truncation_side: Refused = "left"
    use_beam_search: Refused = None
    vllm_xargs: Refused = None
    watermarking: Refused = None
    # llama.cpp's and SGLang's.
    dry_multiplier: Refused = None
    dynatemp_range: Refused = None
    ebnf: Refused = None
    json_schema: RefusedIfSet = None
    lora: Refused = None
    lora_path: Refused = None
    mirostat: Refused = None
    regex: Refused = None
    repeat_penalty: Refused = 1
    xtc_probability: Refused = None

    @property
    def streams(self) -> bool:
        return bool(self.stream)

    def options(self, field_names: dict[str, str], **own_formats: TypedFormat | None) -> dict[str, Any]:
        """Keywords for a Request. `own_formats` are the API's own fields for structured output."""
        refuse_unsupported(self)
        if isinstance(self.logit_bias, list) and any(self.logit_bias):
            raise refusal("logit_bias", "must be an object that maps token ids to biases, not a list")
        format_field, format = self._format(own_formats)
        names = {
            "format": format_field,
            "truncate": "truncate_prompt_tokens",
            "template_kwargs": "chat_template_kwargs",
            **{field: name for field, name in self.synonyms.items() if given(self, name)},
        }
        max_tokens, stop = (getattr(self, names.get(field, field)) for field in ("max_tokens", "stop"))
        return {
            "dialect": Dialect(keeps_stop_text=bool(self.include_stop_str_in_output), field_names=names | field_names),
            "max_tokens": max_tokens,
            "stop": [stop] if stop and isinstance(stop, str) else stop or [],
            "format": format,
            "truncate": self.truncate_prompt_tokens,
            "logit_bias": self.logit_bias if isinstance(self.logit_bias, dict) else {},
            **given(self, "seed", "stop_token_ids", "ignore_eos", "cache_salt"),
            **self.sampling(),
        }

    def _format(self, own_formats: dict[str, TypedFormat | None]) -> tuple[str, Format | None]:
        asked = own_formats | {"response_format": self.response_format}
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                asked[f"guided_{kind}"] = TypedFormat(kind, value)
        if self.grammar:
            asked["grammar"] = TypedFormat("grammar", self.grammar) if isinstance(self.grammar, str) else self.grammar
        if self.structured_outputs:
            asked |= self.structured_outputs.typed()
        formats = {field: format for field, typed in asked.items() if (format := typed_format(typed, field))}
        if len(formats) > 1:
            first, second, *_ = formats
            raise refusal(first, f"cannot be given together with `{second}`")
        return next(iter(formats.items()), ("response_format", None))
