"""The request bodies of embedding, reranking and classification."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from shoal_router.api.errors import refusal
from shoal_router.api.openai_bodies import ChatMessage
from shoal_router.api.refused import Refused, refuse_unsupported
from shoal_router.pooling import Truncation
from shoal_router.request import Chat


class PoolingBody(Struct, kw_only=True):
    truncate: bool | None = None
    truncate_prompt_tokens: Annotated[int | None, Meta(description="-1 is the model's limit.")] = None

    # vLLM's.
    add_generation_prompt: Refused = None
    chat_template: Refused = None
    continue_final_message: Refused = None
    media_io_kwargs: Refused = None
    mm_processor_kwargs: Refused = None
    padding: Refused = "do_not_pad"
    truncation_side: Refused = "right"

    @property
    def truncation(self) -> Truncation:
        if self.truncate_prompt_tokens is None:
            return bool(self.truncate)
        return self.truncate_prompt_tokens == -1 or self.truncate_prompt_tokens

    def check_fields(self) -> None:
        refuse_unsupported(self)


class EmbeddingsBody(PoolingBody, kw_only=True):
    input: str | list[str | int | list[int]] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    prompt_name: str | None = None
    # vLLM's current and former name for normalization.
    use_activation: Literal[True] | None = None
    normalize: Literal[True] | None = None
    endianness: Literal["native", "little"] | None = None
    add_special_tokens: Refused = True
    embed_dtype: Refused = "float32"
    chat_template_kwargs: Refused = None
    messages: Refused = None


class Document(Struct):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: int | None = None
    return_documents: bool | None = None
    # vLLM's and Cohere's.
    add_special_tokens: Refused = True
    chat_template_kwargs: Refused = None
    instruction: Refused = None
    max_chunks_per_doc: Refused = None
    max_tokens_per_doc: Refused = None
    max_tokens_per_query: Refused = None
    rank_fields: Refused = None
    use_activation: Refused = True


class ClassifyBody(PoolingBody, kw_only=True):
    input: str | list[str | int | list[str | int]] | None = None
    messages: list[ChatMessage] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    use_activation: Refused = True

    def check_fields(self) -> None:
        super().check_fields()
        if (self.input is None) == (self.messages is None):
            raise refusal("input", "or `messages` is required, and only one of them")
        if self.chat_template_kwargs and self.messages is None:
            raise refusal("chat_template_kwargs", "applies only to `messages`")
        # A chat template writes its own special tokens.
        if self.add_special_tokens not in (None, self.messages is None):
            raise refusal("add_special_tokens", "must be true for `input`, and false for `messages`")

    def to_chat(self) -> Chat:
        messages = [message.message() for message in self.messages or []]
        return Chat(messages, template_kwargs=self.chat_template_kwargs or {})
