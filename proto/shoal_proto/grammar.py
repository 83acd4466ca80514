"""Compiles grammars, in the same way for the router's workers that check them and the shards that follow them."""

import json
from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from shoal_proto.shard_pb2 import Vocabulary

# llguidance recurses without a depth limit. A grammar that fits the stack of a worker then fits that of a shard.
WORKER_STACK_BYTES = 8 << 20
SHARD_STACK_BYTES = 8 * WORKER_STACK_BYTES

# An object takes 4 Earley items in a row for each optional property, so the default of 2,000 allows fewer than 500.
# A verbose error would repeat the output so far.
_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=1_000_000, verbose_errors=False)
_PREFILL_COMMENT = "// prefill: "


def attach_prefill(grammar: str, prefill: Sequence[str | int]) -> str:
    """A grammar whose matchers have already consumed `prefill`, which has texts and token ids."""
    return f"{_PREFILL_COMMENT}{json.dumps(prefill)}\n{grammar}"


class GrammarCompiler:
    """Making one holds the GIL for a while, so do it at start-up. Compiling does not, and is safe across threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.end_tokens = frozenset(vocabulary.end_tokens)
        # A tokenizer that llguidance cannot read is no reason not to serve other requests.
        self.fault: str | None = None
        try:
            self._tokenizer = LLTokenizer(vocabulary.tokenizer, eos_token=sorted(self.end_tokens) or None)
        except ValueError as error:
            self.fault = str(error)

    def matcher(self, grammar: str) -> LLMatcher:
        """Compiles a matcher at the grammar's start. It is in its error state if the grammar does not compile."""
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        if grammar.startswith(_PREFILL_COMMENT):
            for piece in json.loads(grammar[len(_PREFILL_COMMENT) : grammar.index("\n")]):
                matcher.consume_tokens([piece] if isinstance(piece, int) else self._tokenizer.greedy_tokenize(piece))
        # The lexer is built lazily: some errors show only here, and copies inherit the states that this builds.
        matcher.compute_bitmask()
        return matcher
