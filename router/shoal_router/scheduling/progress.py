"""What a step, or several that were merged, added to a sequence."""

from msgspec import Struct

from shoal_proto.shard_pb2 import FINISH_NONE, Finish, Token
from shoal_router.scheduling.sequence import Sequence


class Progress(Struct, gc=False):
    """It refers to the step's reply only for logprobs: keeping protobuf's objects alive slows all use of them."""

    sequence: Sequence
    ids: list[int]
    finish: Finish = FINISH_NONE
    # The tokens of `ids`, if the sequence has logprobs.
    scored_tokens: list[Token] | None = None
    # Prompt logprobs that have not been reported before.
    scores: list[Token] | None = None
    # The output of a model that embeds or classifies.
    pooled: bytes = b""
    # The steps that gave `ids`, if there are any.
    step_count: int = 1

    def merge(self, later: "Progress") -> None:
        if self.ids and later.ids:
            self.step_count += 1
        self.ids += later.ids
        self.finish = later.finish
        if later.scored_tokens:
            self.scored_tokens = (self.scored_tokens or []) + later.scored_tokens
        if later.scores:
            self.scores = (self.scores or []) + later.scores
