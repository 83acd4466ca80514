"""Where a sequence stands in its grammar, and so which tokens may come next."""

import threading
import time
from collections import Counter

from llguidance import LLMatcher

from shoal_proto.grammar import GrammarCompiler
from shoal_proto.shard_pb2 import PrepareRequest, Vocabulary


class GrammarCache:
    """The grammars that the router has prepared and not released. Safe across threads."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._compiler = GrammarCompiler(vocabulary)
        self.end_tokens = self._compiler.end_tokens
        self._matchers: dict[str, LLMatcher] = {}
        self._ref_counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def prepare(self, request: PrepareRequest) -> None:
        with self._lock:
            for grammar in request.released_grammars:
                self._ref_counts[grammar] -= 1
                if not self._ref_counts[grammar]:
                    del self._ref_counts[grammar], self._matchers[grammar]
        matcher = self._compiler.matcher(grammar := request.grammar)
        with self._lock:
            self._ref_counts[grammar] += 1
            self._matchers[grammar] = matcher

    def create_matcher(self, grammar: str) -> LLMatcher:
        prepared = self._matchers.get(grammar)
        return prepared.deep_copy() if prepared else self._compiler.matcher(grammar)


class Constraint:
    def __init__(self, matcher: LLMatcher, generated: list[int], mask_bytes: int) -> None:
        matcher.consume_tokens(generated)
        # The CPU time spent on masks since the runner last reset it.
        self.cpu_s = 0.0
        self._matcher, self._mask_bytes = matcher, mask_bytes
        # Drafts are tried on a copy: some grammars cannot be rolled back.
        self._ahead: LLMatcher | None = None
        self._masks: list[bytes] = []

    @property
    def has_failed(self) -> bool:
        return self._matcher.is_error()

    def masks(self, drafts: list[int]) -> list[bytes]:
        """A bit for each token, for the next position and after each draft, up to the first that breaks the grammar.

        Between two calls of `advance`, each call's drafts must start with those of the last.
        """
        started_s = time.thread_time()
        masks = self._masks = self._masks or [self._mask(self._matcher)]
        for token in drafts[len(masks) - 1 :]:
            if not masks[-1][token // 8] >> token % 8 & 1:
                break
            ahead = self._ahead = self._ahead or self._matcher.deep_copy()
            ahead.consume_token(token)
            mask = self._mask(ahead)
            if ahead.is_error():
                break
            masks.append(mask)
        self.cpu_s += time.thread_time() - started_s
        return masks[: 1 + len(drafts)]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._ahead, self._masks = None, []

    def _mask(self, matcher: LLMatcher) -> bytes:
        # A model can have more tokens than its tokenizer, or fewer.
        return matcher.compute_bitmask()[: self._mask_bytes].ljust(self._mask_bytes, b"\0")
