"""How much the server can take, worked out from its settings, the model and the shards."""

import math
from dataclasses import dataclass

from shoal_proto.errors import StartupError
from shoal_proto.launch import Launch
from shoal_proto.model import ModelDescription
from shoal_proto.pooling import describe_pooling
from shoal_proto.settings import Settings
from shoal_proto.shard_pb2 import ShardInfo


@dataclass(frozen=True)
class Capacity:
    num_pages: int
    cache_tokens: int
    cache_bytes: int
    max_total_tokens: int
    max_input_tokens: int
    max_sequences: int


def work_out_capacity(launch: Launch, model: ModelDescription, shards: list[ShardInfo]) -> Capacity:
    settings = launch.settings
    if model.task == "generate":
        return _for_generating(settings, model, shards)
    # There is no cache and no output.
    max_input = describe_pooling(launch.model_folder, model).input_limit(settings)
    return Capacity(0, 0, 0, max_input, max_input, settings.max_concurrent_requests)


def _for_generating(settings: Settings, model: ModelDescription, shards: list[ShardInfo]) -> Capacity:
    num_pages, page_tokens = min(shard.max_pages for shard in shards), shards[0].page_tokens
    cache_tokens = num_pages * page_tokens
    page_bytes = sum(shard.page_bytes for shard in shards)
    if not num_pages:
        raise StartupError(f"The KV cache has no room for one page of {page_bytes:,} bytes. Raise --kv-cache-memory.")
    if cap := settings.max_batch_total_tokens:
        for flag, count in [
            ("--max-total-tokens", settings.max_total_tokens),
            ("--max-batch-prefill-tokens", settings.max_batch_prefill_tokens),
        ]:
            if count and count > cap:
                raise StartupError(f"{flag} is {count}, but must be at most --max-batch-total-tokens, which is {cap}.")
        num_pages, cache_tokens = min(num_pages, math.ceil(cap / page_tokens)), min(cache_tokens, cap)

    context_tokens = model.context_tokens
    max_total = settings.max_total_tokens or min(model.default_context_tokens, cache_tokens)
    if not 2 <= max_total <= context_tokens:
        raise StartupError(f"--max-total-tokens is {max_total}, but must be from 2 to the model's {context_tokens}.")
    if max_total > cache_tokens:
        raise StartupError(
            f"--max-total-tokens is {max_total}, but the KV cache holds {cache_tokens} tokens. "
            "Lower it, or raise --kv-cache-memory."
        )
    max_input = settings.max_input_tokens or max_total - 1
    if max_input >= max_total:
        raise StartupError(
            f"--max-input-tokens is {max_input}, but must be less than the {max_total} tokens "
            "that prompt and output may have together."
        )
    return Capacity(
        num_pages, cache_tokens, num_pages * page_bytes, max_total, max_input, settings.max_concurrent_requests
    )
