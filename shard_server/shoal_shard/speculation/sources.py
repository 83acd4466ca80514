"""The models that drafts can come from, as loading hands them to the runner."""

import math
from concurrent.futures import Future
from dataclasses import dataclass

from shoal_shard.decoder import Decoder
from shoal_shard.forward import Model
from shoal_shard.group import Bulletin


@dataclass
class Sources:
    bulletin: Bulletin
    # Whether to draft only where it pays, or all that a step allows.
    adaptive: bool
    draft_model: Model | None = None
    low_bit_copy: Future[Decoder] | None = None
    # When the last step ended, by `time.monotonic`. Infinite while one runs.
    idle_since_s: float = math.inf
