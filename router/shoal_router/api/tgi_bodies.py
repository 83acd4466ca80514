"""The bodies of Text Generation Inference's requests, and the Request that one means."""

from typing import Annotated

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from shoal_proto.sampling import SamplingOptions
from shoal_router.api.errors import refusal
from shoal_router.api.formats import TypedFormat, typed_format
from shoal_router.api.options import given
from shoal_router.api.refused import Refused, refuse_unsupported
from shoal_router.request import Dialect, Request

_DIALECT = Dialect(
    keeps_stop_text=True,
    processes_logprobs=True,
    penalises_share=True,
    takes_model_defaults=False,
    field_names={
        "prompt": "inputs",
        "prompts": "best_of",
        "max_tokens": "max_new_tokens",
        "top_logprobs": "top_n_tokens",
        "format": "grammar",
        "echo": "decoder_input_details",
    },
)
# With `truncate`, an input can be as large as the body, and a reply repeats it for each candidate.
_MAX_REPEATED_CHARS = 64_000_000


class Parameters(SamplingOptions, kw_only=True):
    do_sample: bool | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    max_new_tokens: int | None = None
    stop: list[str] | None = None
    truncate: int | None = None
    best_of: int | None = None
    top_n_tokens: int | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    return_full_text: bool | None = None
    grammar: TypedFormat | None = None
    cache_salt: str | None = None
    watermark: Refused = None
    adapter_id: Refused = None

    @property
    def samples(self) -> bool:
        return bool(self.do_sample or self.temperature not in (None, 1) or self.top_k or self.top_p or self.typical_p)

    @property
    def has_details(self) -> bool:
        return bool(self.details or self.decoder_input_details)

    def check(self, streams: bool, max_best_of: int) -> None:
        """The rules in which TGI is stricter than a Request."""
        refuse_unsupported(self)
        for field, value in given(self, "temperature", "top_k", "max_new_tokens", "best_of").items():
            if value <= 0:
                raise refusal(field, "must be above 0")
        for field, value in given(self, "top_p", "typical_p").items():
            if not 0 < value < 1:
                raise refusal(field, "must be above 0 and below 1")
        if (self.best_of or 1) > max_best_of:
            raise refusal("best_of", f"must be at most {max_best_of}")
        if (self.best_of or 1) > 1 and (streams or not self.samples or self.seed is not None):
            raise refusal("best_of", "above 1 needs sampling, no `seed` and no stream")
        if self.decoder_input_details and streams:
            raise refusal("decoder_input_details", "cannot be streamed")


class GenerateBody(Struct):
    inputs: str
    parameters: Parameters | None = None
    # Here too, so that a gateway can set it in the same place on every API.
    cache_salt: str | None = None

    @property
    def options(self) -> Parameters:
        return self.parameters or Parameters(do_sample=True)

    @property
    def streams(self) -> bool:
        return False

    def repeats_inputs(self, takes_images: bool) -> bool:
        return bool(self.options.return_full_text)

    def check(self, max_best_of: int, takes_images: bool) -> None:
        if takes_images and "![](" in self.inputs:
            raise refusal("inputs", "cannot hold an image as `![](...)`. Send it to /v1/chat/completions")
        self.options.check(self.streams, max_best_of)
        num_repeated = len(self.inputs) * ((self.options.best_of or 1) - 1)
        if self.repeats_inputs(takes_images) and num_repeated > _MAX_REPEATED_CHARS:
            raise refusal("return_full_text", f"with `best_of` may repeat at most {_MAX_REPEATED_CHARS} characters")

    def request(self) -> Request:
        options, best_of = self.options, self.options.best_of or 1
        sampling = options.sampling()
        if not options.samples:
            sampling["temperature"] = 0
        return Request(
            # As prompts and not as choices, each candidate gets a seed that repeats it.
            prompts=[self.inputs] * best_of,
            dialect=_DIALECT,
            max_tokens=options.max_new_tokens,
            format=typed_format(options.grammar, "grammar"),
            logprobs=self.streams or options.has_details or best_of > 1,
            top_logprobs=options.top_n_tokens or 0,
            echo=bool(options.decoder_input_details),
            **sampling,
            **given(options, "seed", "stop", "truncate", "cache_salt") | given(self, "cache_salt"),
        )


class StreamBody(GenerateBody):
    @property
    def streams(self) -> bool:
        return True


class RootBody(GenerateBody):
    stream: bool | None = None

    @property
    def streams(self) -> bool:
        return bool(self.stream)

    def repeats_inputs(self, takes_images: bool) -> bool:
        """By default it does what Hugging Face's pipeline for the model would."""
        asked = self.options.return_full_text
        return not takes_images if asked is None else asked


class TokenizeBody(Struct):
    inputs: str | None = None
    # vLLM's.
    add_special_tokens: Refused = True
    messages: Refused = None
    prompt: Refused = None

    def get_text(self) -> str:
        if self.inputs is None:
            for field in given(self, "prompt", "messages"):
                raise refusal(field, "is not supported. Send a text as `inputs`, or `messages` to /chat_tokenize")
            raise refusal("inputs", "is required")
        refuse_unsupported(replace(self, prompt=None, messages=None))
        return self.inputs


class VertexBody(Struct):
    instances: Annotated[list[Raw], Meta(description="Bodies of /generate or of /v1/chat/completions.")]
