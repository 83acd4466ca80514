"""What every API translates to and from: a Request goes in, and Events come out."""

from enum import Enum, auto
from typing import Any, Literal

from msgspec import Struct

from shoal_proto.sampling import SamplingOptions


class Image(Struct, frozen=True):
    url: str


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    # A JSON Schema.
    parameters: dict[str, Any] | None = None
    # Whether a schema that cannot be enforced is refused even when the call is not forced.
    strict: bool = False


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    # JSON text.
    arguments: str


class Message(Struct, frozen=True, omit_defaults=True):
    # system or developer, user, assistant, tool.
    role: str
    # A list has the client's content parts. Text parts are joined by newlines, unless the template iterates over them.
    content: str | list[str | Image]
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None

    @property
    def parts(self) -> list[str | Image]:
        return [self.content] if isinstance(self.content, str) else self.content


class Chat(Struct, frozen=True):
    """A conversation to answer."""

    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    # The one tool that must be called.
    forced_tool: str | None = None
    parallel_tool_calls: bool = True
    # Added to the last question, if there are tools. Where the template has no place for those, they follow it.
    tool_prompt: str | None = None
    # None leaves these to the model. One that does not reason ignores them.
    thinks: bool | None = None
    reasoning_effort: str | None = None
    max_thinking_tokens: int | None = None
    template_kwargs: dict[str, Any] = {}
    # Whether a last message from the assistant is continued, or followed by a new one.
    continues: bool = True
    # Whether it is over, as one for a reward model to score is: nothing is to be answered or continued.
    is_whole: bool = False

    @property
    def is_continued(self) -> bool:
        last = self.messages[-1]
        return self.continues and last.role == "assistant" and not last.tool_calls and not self.is_whole

    @property
    def forces_call(self) -> bool:
        return self.forced_tool is not None or self.tool_choice == "required"

    @property
    def images(self) -> list[Image]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Image)]


Prompt = str | list[int] | Chat


class Tokenized(Struct, frozen=True):
    # A chat's text is its template's.
    text: str
    ids: list[int]
    # Where each token starts and stops in the text's UTF-8 bytes.
    offsets: list[tuple[int, int]]


class Format(Struct, frozen=True):
    """What the answer must look like. `value` is a JSON Schema, a pattern, the strings to pick from, or a grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: dict[str, Any] | str | list[str]


class Dialect(Struct, frozen=True, kw_only=True):
    """The conventions in which APIs differ. The defaults are OpenAI's."""

    keeps_stop_text: bool = False
    # Whether logprobs are taken after penalties, temperature and filters.
    processes_logprobs: bool = False
    # Whether the frequency penalty goes by a token's share of prompt and output, or by its count in the output.
    penalises_share: bool = False
    # Whether the model's generation config fills in what a request leaves out.
    takes_model_defaults: bool = True
    # What the API calls a Request's fields, for error messages.
    field_names: dict[str, str] = {}

    def name_of(self, field: str) -> str:
        return self.field_names.get(field, field)


class Request(SamplingOptions, Struct, frozen=True, kw_only=True):  # type: ignore[misc]
    """Generates `n` choices for each prompt. Choice `c` of prompt `p` has the index `p * n + c`."""

    prompts: list[Prompt]
    dialect: Dialect = Dialect()
    n: int = 1
    # None is all the context that the prompt leaves.
    max_tokens: int | None = None
    # Keep only this many of a prompt's last tokens.
    truncate: int | None = None
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    format: Format | None = None
    # Requests share cached prefixes only with those of the same salt.
    cache_salt: str | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None

    logprobs: bool = False
    top_logprobs: int = 0
    # Report the prompt's tokens too, and score them if `logprobs` is set.
    echo: bool = False
    # Whether each choice of the response repeats its prompt's token ids, which counts against the memory budget.
    returns_prompt_token_ids: bool = False


class Token(Struct, gc=False):
    id: int
    # The characters that this token completes: none, if it ends inside one.
    text: str
    # None for a prompt's first token, and when logprobs were not asked for.
    logprob: float | None
    # Control and end tokens are left out of an event's text.
    special: bool
    top: "tuple[Token, ...]" = ()


class Finish(Enum):
    END_TOKEN = auto()
    STOP_STRING = auto()
    LENGTH = auto()
    TOOL_CALLS = auto()

    @property
    def reason(self) -> str:
        return {Finish.LENGTH: "length", Finish.TOOL_CALLS: "tool_calls"}.get(self, "stop")


class ToolDelta(Struct, gc=False):
    """A piece of a choice's tool call number `index`. The first has the id and the whole name. Calls never overlap."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


class Event(Struct, gc=False):
    """What one step added to one choice. A whole reply is the sum of its events."""

    index: int
    text: str
    tokens: list[Token]
    finish: Finish | None
    # With `echo`, a choice's first event has the whole prompt.
    prompt_tokens: list[Token]
    # All reasoning comes before any text or call. Within an event, the text comes before the calls.
    reasoning: str = ""
    # In a whole reply, one for each call.
    tool_calls: tuple[ToolDelta, ...] = ()
    # The string that matched, with Finish.STOP_STRING.
    stop_string: str | None = None
