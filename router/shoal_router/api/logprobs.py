"""What several APIs do with logprobs."""

from statistics import fmean

from msgspec import Raw, Struct

from shoal_router.api.route import to_json
from shoal_router.request import Event, Token
from shoal_router.text.tokenizer import Tokenizer


class _Entry(Struct, gc=False, omit_defaults=True):
    token: str
    logprob: float | None
    bytes: tuple[int, ...]
    top_logprobs: "list[_Entry] | None" = None


def logprob_entries(tokenizer: Tokenizer, tokens: list[Token], as_token_ids: bool = False) -> list[Raw]:
    """In the form of chat and Responses. They are encoded one by one, since encoding a long list would hold the GIL."""

    def entry(token: Token, top: list[_Entry] | None = None) -> _Entry:
        label = format_token_id(token) if as_token_ids else token.text
        return _Entry(label, token.logprob, tuple(tokenizer.token_bytes(token.id)), top)

    return [Raw(to_json(entry(token, [entry(other) for other in token.top]))) for token in tokens]


def format_token_id(token: Token) -> str:
    """The label of a token under `return_tokens_as_token_ids`."""
    return f"token_id:{token.id}"


def mean_logprob(result: Event) -> float:
    """What `best_of` ranks by."""
    return fmean([token.logprob or 0 for token in result.tokens] or [0])
