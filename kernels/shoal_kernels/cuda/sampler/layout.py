"""What both of the sampler's kernels know of a row: its sampling parameters, and its buffers in the scratch memory."""

from typing import NamedTuple

import triton
import triton.language as tl

from shoal_kernels.sampling import Logprobs, Setting

CHUNK_TOKENS = tl.constexpr(128)
# A split is the part of a row that one program of `summarize_chunks` reads.
SPLIT_CHUNKS = tl.constexpr(16)
SPLIT_TOKENS = tl.constexpr(SPLIT_CHUNKS.value * CHUNK_TOKENS.value)
# The size of `RowBuffers` for each chunk.
CHUNK_FLOATS = tl.constexpr(3 * CHUNK_TOKENS.value + 6)

# Triton reads a global only if it is a constexpr.
RAW, PROCESSED = tl.constexpr(Logprobs.RAW.value), tl.constexpr(Logprobs.PROCESSED.value)
NUM_SETTINGS = tl.constexpr(len(Setting))
PROMPT_LENGTH = tl.constexpr(Setting.PROMPT_LENGTH.value)
NUM_BIASES = tl.constexpr(Setting.NUM_BIASES.value)
REPETITION_PENALTY = tl.constexpr(Setting.REPETITION_PENALTY.value)
PRESENCE_PENALTY = tl.constexpr(Setting.PRESENCE_PENALTY.value)
FREQUENCY_PENALTY = tl.constexpr(Setting.FREQUENCY_PENALTY.value)
SHARE_PENALTY = tl.constexpr(Setting.SHARE_PENALTY.value)
TEMPERATURE = tl.constexpr(Setting.TEMPERATURE.value)
TOP_K = tl.constexpr(Setting.TOP_K.value)
TOP_P = tl.constexpr(Setting.TOP_P.value)
MIN_P = tl.constexpr(Setting.MIN_P.value)
TYPICAL_P = tl.constexpr(Setting.TYPICAL_P.value)
LOGPROBS = tl.constexpr(Setting.LOGPROBS.value)
TOP_LOGPROBS = tl.constexpr(Setting.TOP_LOGPROBS.value)
MASKED = tl.constexpr(Setting.MASKED.value)


class RowParams(NamedTuple):
    """Scalars. Most are columns of `SamplingTable.settings`."""

    slot: tl.tensor
    length: tl.tensor
    prompt_length: tl.tensor
    bias_count: tl.tensor
    repetition_penalty: tl.tensor
    presence_penalty: tl.tensor
    frequency_penalty: tl.tensor
    share_penalty: tl.tensor
    temperature: tl.tensor
    top_k: tl.tensor
    top_p: tl.tensor
    min_p: tl.tensor
    typical_p: tl.tensor
    logprobs: tl.tensor
    top_logprobs: tl.tensor
    is_masked: tl.tensor


class RowBuffers(NamedTuple):
    """Pointers. Each buffer covers whole splits, so the last may extend past the vocabulary."""

    # One element for each token. `adjusted_logits` is written only if `adjusts_logits`.
    adjusted_logits: tl.tensor
    candidate_scores: tl.tensor
    candidate_ids: tl.tensor
    # One element for each chunk. Sums and Gumbel maxima are relative to the chunk's own maximum.
    raw_maxima: tl.tensor
    raw_exp_sums: tl.tensor
    maxima: tl.tensor
    exp_sums: tl.tensor
    gumbel_maxima: tl.tensor
    candidate_chunks: tl.tensor


@triton.jit
def load_row_params(row, slots, positions, all_settings):
    slot, length = tl.load(slots + row).to(tl.int64), tl.load(positions + row) + 1
    settings = all_settings + slot * NUM_SETTINGS
    prompt_length = tl.load(settings + PROMPT_LENGTH).to(tl.int32)
    return RowParams(
        slot,
        length,
        prompt_length,
        tl.load(settings + NUM_BIASES).to(tl.int32),
        tl.load(settings + REPETITION_PENALTY),
        tl.load(settings + PRESENCE_PENALTY),
        tl.load(settings + FREQUENCY_PENALTY),
        tl.load(settings + SHARE_PENALTY),
        tl.load(settings + TEMPERATURE),
        tl.load(settings + TOP_K),
        tl.load(settings + TOP_P),
        tl.load(settings + MIN_P),
        tl.load(settings + TYPICAL_P),
        # A token that the prompt gives is always scored, from the raw logits.
        tl.where(length < prompt_length, RAW, tl.load(settings + LOGPROBS).to(tl.int32)),
        tl.load(settings + TOP_LOGPROBS).to(tl.int32),
        tl.load(settings + MASKED) != 0,
    )


@triton.jit
def has_penalties(params):
    additive = (params.presence_penalty != 0) | (params.frequency_penalty != 0) | (params.share_penalty != 0)
    return additive | (params.repetition_penalty != 0)


@triton.jit
def adjusts_logits(params):
    return has_penalties(params) | (params.bias_count != 0) | params.is_masked


@triton.jit
def has_filters(params):
    """Filters apply only with a temperature."""
    any_filter = (params.top_k != 0) | (params.top_p != 0) | (params.min_p != 0) | (params.typical_p != 0)
    return any_filter & (params.temperature != 0)


@triton.jit
def count_chunks(vocab_size):
    return tl.cdiv(vocab_size, SPLIT_TOKENS) * SPLIT_CHUNKS


@triton.jit
def get_row_buffers(scratch, row_in_launch, vocab_size):
    chunk_count = count_chunks(vocab_size)
    token_count = chunk_count * CHUNK_TOKENS
    by_token = scratch + row_in_launch.to(tl.int64) * chunk_count * CHUNK_FLOATS
    by_chunk = by_token + 3 * token_count
    return RowBuffers(
        by_token,
        by_token + token_count,
        (by_token + 2 * token_count).to(tl.pointer_type(tl.int32)),
        by_chunk,
        by_chunk + chunk_count,
        by_chunk + 2 * chunk_count,
        by_chunk + 3 * chunk_count,
        by_chunk + 4 * chunk_count,
        (by_chunk + 5 * chunk_count).to(tl.pointer_type(tl.int32)),
    )
