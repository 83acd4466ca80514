from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Logprobs(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LOGPROBS_NONE: _ClassVar[Logprobs]
    LOGPROBS_RAW: _ClassVar[Logprobs]
    LOGPROBS_PROCESSED: _ClassVar[Logprobs]

class Finish(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_NONE: _ClassVar[Finish]
    FINISH_END_TOKEN: _ClassVar[Finish]
    FINISH_LENGTH: _ClassVar[Finish]
    FINISH_NOT_FINITE: _ClassVar[Finish]
    FINISH_GRAMMAR_FAILED: _ClassVar[Finish]
    FINISH_REJECTED: _ClassVar[Finish]
    FINISH_IMAGE_FAILED: _ClassVar[Finish]
LOGPROBS_NONE: Logprobs
LOGPROBS_RAW: Logprobs
LOGPROBS_PROCESSED: Logprobs
FINISH_NONE: Finish
FINISH_END_TOKEN: Finish
FINISH_LENGTH: Finish
FINISH_NOT_FINITE: Finish
FINISH_GRAMMAR_FAILED: Finish
FINISH_REJECTED: Finish
FINISH_IMAGE_FAILED: Finish

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ShardInfo(_message.Message):
    __slots__ = ("rank", "pid", "device", "backend", "dtype", "weight_bytes", "page_tokens", "page_bytes", "max_pages", "max_slots", "max_step_tokens", "max_drafts", "quantized_bits", "draft_bytes", "mixed_prompt_tokens", "model_impl", "expert_parallel", "output_width")
    RANK_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_PAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_SLOTS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    QUANTIZED_BITS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MIXED_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MODEL_IMPL_FIELD_NUMBER: _ClassVar[int]
    EXPERT_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_WIDTH_FIELD_NUMBER: _ClassVar[int]
    rank: int
    pid: int
    device: str
    backend: str
    dtype: str
    weight_bytes: int
    page_tokens: int
    page_bytes: int
    max_pages: int
    max_slots: int
    max_step_tokens: int
    max_drafts: int
    quantized_bits: int
    draft_bytes: int
    mixed_prompt_tokens: int
    model_impl: str
    expert_parallel: bool
    output_width: int
    def __init__(self, rank: _Optional[int] = ..., pid: _Optional[int] = ..., device: _Optional[str] = ..., backend: _Optional[str] = ..., dtype: _Optional[str] = ..., weight_bytes: _Optional[int] = ..., page_tokens: _Optional[int] = ..., page_bytes: _Optional[int] = ..., max_pages: _Optional[int] = ..., max_slots: _Optional[int] = ..., max_step_tokens: _Optional[int] = ..., max_drafts: _Optional[int] = ..., quantized_bits: _Optional[int] = ..., draft_bytes: _Optional[int] = ..., mixed_prompt_tokens: _Optional[int] = ..., model_impl: _Optional[str] = ..., expert_parallel: bool = ..., output_width: _Optional[int] = ...) -> None: ...

class WarmupRequest(_message.Message):
    __slots__ = ("num_pages", "vocabulary")
    NUM_PAGES_FIELD_NUMBER: _ClassVar[int]
    VOCABULARY_FIELD_NUMBER: _ClassVar[int]
    num_pages: int
    vocabulary: Vocabulary
    def __init__(self, num_pages: _Optional[int] = ..., vocabulary: _Optional[_Union[Vocabulary, _Mapping]] = ...) -> None: ...

class WarmupReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Vocabulary(_message.Message):
    __slots__ = ("tokenizer", "size", "end_tokens")
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokenizer: str
    size: int
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tokenizer: _Optional[str] = ..., size: _Optional[int] = ..., end_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("grammar", "released_grammars")
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    RELEASED_GRAMMARS_FIELD_NUMBER: _ClassVar[int]
    grammar: str
    released_grammars: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, grammar: _Optional[str] = ..., released_grammars: _Optional[_Iterable[str]] = ...) -> None: ...

class PrepareReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Step(_message.Message):
    __slots__ = ("number", "admissions", "items", "copies")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    number: int
    admissions: _containers.RepeatedCompositeFieldContainer[Admission]
    items: _containers.RepeatedCompositeFieldContainer[Item]
    copies: _containers.RepeatedCompositeFieldContainer[PageCopy]
    def __init__(self, number: _Optional[int] = ..., admissions: _Optional[_Iterable[_Union[Admission, _Mapping]]] = ..., items: _Optional[_Iterable[_Union[Item, _Mapping]]] = ..., copies: _Optional[_Iterable[_Union[PageCopy, _Mapping]]] = ...) -> None: ...

class PageCopy(_message.Message):
    __slots__ = ("source", "target")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    source: int
    target: int
    def __init__(self, source: _Optional[int] = ..., target: _Optional[int] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("slot", "tokens", "prompt_length", "num_cached", "max_length", "end_tokens", "sampling", "grammar", "images", "token_types")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    NUM_CACHED_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPES_FIELD_NUMBER: _ClassVar[int]
    slot: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    num_cached: int
    max_length: int
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    sampling: Sampling
    grammar: str
    images: _containers.RepeatedCompositeFieldContainer[Image]
    token_types: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, slot: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., num_cached: _Optional[int] = ..., max_length: _Optional[int] = ..., end_tokens: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., grammar: _Optional[str] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., token_types: _Optional[_Iterable[int]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("start", "end", "digest", "file")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    digest: bytes
    file: bytes
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., digest: _Optional[bytes] = ..., file: _Optional[bytes] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty", "share_penalty", "temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "choice", "logprobs", "top_logprobs")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    SHARE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TYPICAL_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    logit_bias: _containers.ScalarMap[int, float]
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    share_penalty: float
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    typical_p: float
    seed: int
    choice: int
    logprobs: Logprobs
    top_logprobs: int
    def __init__(self, logit_bias: _Optional[_Mapping[int, float]] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., share_penalty: _Optional[float] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., typical_p: _Optional[float] = ..., seed: _Optional[int] = ..., choice: _Optional[int] = ..., logprobs: _Optional[_Union[Logprobs, str]] = ..., top_logprobs: _Optional[int] = ...) -> None: ...

class Item(_message.Message):
    __slots__ = ("slot", "allowance", "new_pages", "score_prompt")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    ALLOWANCE_FIELD_NUMBER: _ClassVar[int]
    NEW_PAGES_FIELD_NUMBER: _ClassVar[int]
    SCORE_PROMPT_FIELD_NUMBER: _ClassVar[int]
    slot: int
    allowance: int
    new_pages: _containers.RepeatedScalarFieldContainer[int]
    score_prompt: bool
    def __init__(self, slot: _Optional[int] = ..., allowance: _Optional[int] = ..., new_pages: _Optional[_Iterable[int]] = ..., score_prompt: bool = ...) -> None: ...

class StepReply(_message.Message):
    __slots__ = ("number", "outputs", "seconds", "drafts_proposed", "drafts_accepted", "grammar_seconds")
    class GrammarSecondsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_PROPOSED_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_SECONDS_FIELD_NUMBER: _ClassVar[int]
    number: int
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    seconds: float
    drafts_proposed: int
    drafts_accepted: int
    grammar_seconds: _containers.ScalarMap[int, float]
    def __init__(self, number: _Optional[int] = ..., outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., seconds: _Optional[float] = ..., drafts_proposed: _Optional[int] = ..., drafts_accepted: _Optional[int] = ..., grammar_seconds: _Optional[_Mapping[int, float]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("slot", "tokens", "prompt_tokens", "finish", "pooled", "num_encoded")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    NUM_ENCODED_FIELD_NUMBER: _ClassVar[int]
    slot: int
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    prompt_tokens: _containers.RepeatedCompositeFieldContainer[Token]
    finish: Finish
    pooled: bytes
    num_encoded: int
    def __init__(self, slot: _Optional[int] = ..., tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., prompt_tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., finish: _Optional[_Union[Finish, str]] = ..., pooled: _Optional[bytes] = ..., num_encoded: _Optional[int] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "logprob", "top_ids", "top_logprobs")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...
