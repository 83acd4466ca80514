"""The sampler's first kernel: biases, penalties and the grammar mask, then a summary of each chunk."""

import triton
import triton.language as tl

from shoal_kernels.cuda.chain import wait_for_turn
from shoal_kernels.cuda.sampler.layout import (
    CHUNK_TOKENS,
    PROCESSED,
    RAW,
    SPLIT_CHUNKS,
    SPLIT_TOKENS,
    adjusts_logits,
    get_row_buffers,
    has_filters,
    has_penalties,
    load_row_params,
)
from shoal_kernels.cuda.sampler.scores import (
    INFINITY,
    LIMIT,
    add_gumbel_noise,
    get_max_score,
    load_row_key,
    load_scores,
    scale_logits,
)

SCATTER_BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["first_row", "slots", "positions", "tokens_stride", "bias_stride", "masks_stride"])
def summarize_chunks(
    first_row,
    all_logits,
    logits_stride,
    vocab_size,
    slots,
    positions,
    settings,
    keys,
    tokens,
    tokens_stride,
    scratch,
    bias_tokens,
    bias_values,
    bias_stride,
    mask_offsets,
    masks,
    masks_stride,
    CHAINED: tl.constexpr,
):
    """The grid is (splits, rows). A program writes only its own split of each buffer, and only what the row needs."""
    wait_for_turn(CHAINED)
    row = (first_row + tl.program_id(1)).to(tl.int64)
    chunks = tl.program_id(0) * SPLIT_CHUNKS + tl.arange(0, SPLIT_CHUNKS)
    ids = tl.program_id(0) * SPLIT_TOKENS + tl.arange(0, SPLIT_TOKENS)
    logits = load_scores(all_logits + row * logits_stride, ids, vocab_size)
    params = load_row_params(row, slots, positions, settings)
    buffers = get_row_buffers(scratch, tl.program_id(1), vocab_size)

    # NaN counts as infinity, which fails the row.
    maxima = tl.max(_group_by_chunk(tl.where(logits == logits, logits, INFINITY)), 1)
    tl.store(buffers.raw_maxima + chunks, maxima)
    if params.logprobs == RAW:
        tl.store(buffers.raw_exp_sums + chunks, tl.sum(tl.exp(_group_by_chunk(logits) - _broadcast_maxima(maxima)), 1))
    if params.length < params.prompt_length:
        return

    if adjusts_logits(params):
        if params.bias_count != 0:
            biased_ids, biases = bias_tokens + params.slot * bias_stride, bias_values + params.slot * bias_stride
            logits += _scatter_add(buffers.adjusted_logits, ids, biased_ids, biases, 0, params.bias_count)
        if has_penalties(params):
            logits = _apply_penalties(logits, ids, tokens + params.slot * tokens_stride, params, buffers)
        if params.is_masked:
            mask = masks + (tl.load(mask_offsets + params.slot) + params.length - 1).to(tl.int64) * masks_stride
            words = tl.load(mask + ids // 32, mask=ids < vocab_size, other=0)
            logits = tl.where((words >> (ids % 32)) & 1 != 0, logits, -INFINITY)
        tl.store(buffers.adjusted_logits + ids, logits)
        maxima = tl.max(_group_by_chunk(logits), 1)
    tl.store(buffers.maxima + chunks, maxima)

    offsets = _broadcast_maxima(maxima)
    scores = scale_logits(_group_by_chunk(logits), offsets, params.temperature)
    if has_filters(params) | (params.logprobs == PROCESSED):
        tl.store(buffers.exp_sums + chunks, tl.sum(tl.exp(scores - get_max_score(offsets, params.temperature)), 1))
    if (params.temperature != 0) & ~has_filters(params):
        noisy_scores = add_gumbel_noise(scores, _group_by_chunk(ids), load_row_key(keys, params))
        tl.store(buffers.gumbel_maxima + chunks, tl.max(noisy_scores, 1))


@triton.jit
def _group_by_chunk(values):
    return tl.reshape(values, (SPLIT_CHUNKS, CHUNK_TOKENS))


@triton.jit
def _broadcast_maxima(maxima):
    """A column to subtract from the chunks. It is 0 for a chunk that is all -inf, where the difference would be NaN."""
    return tl.where(maxima == -INFINITY, 0.0, maxima)[:, None]


@triton.jit
def _apply_penalties(logits, ids, history, params, buffers):
    prompt_counts = _scatter_add(buffers.adjusted_logits, ids, history, None, 0, params.prompt_length)
    output_counts = _scatter_add(buffers.adjusted_logits, ids, history, None, params.prompt_length, params.length)
    counts, repetition = prompt_counts + output_counts, params.repetition_penalty
    penalized = tl.where(repetition != 0, tl.where(logits < 0, logits * repetition, logits / repetition), logits)
    penalized -= tl.where(output_counts > 0, params.presence_penalty, 0.0)
    penalized = penalized - params.frequency_penalty * output_counts - params.share_penalty * counts / params.length
    return tl.where(counts > 0, tl.minimum(tl.maximum(penalized, -LIMIT), LIMIT), logits)


@triton.jit
def _scatter_add(accumulator, ids, token_list, value_list, start, end):
    """For each of this split's `ids`, the sum of its values in `[start, end)` of the lists. The default value is 1.

    The order of the atomic additions changes no sum: a token has at most one bias, and counts are integers.
    """
    tl.store(accumulator + ids, 0.0)
    tl.debug_barrier()
    for first in range(start, end, SCATTER_BLOCK):
        indices = first + tl.arange(0, SCATTER_BLOCK)
        listed_ids = tl.load(token_list + indices, mask=indices < end, other=-1)
        in_split = (listed_ids >= 0) & (listed_ids // SPLIT_TOKENS == tl.program_id(0))
        values = 1.0 if value_list is None else tl.load(value_list + indices, mask=in_split)
        tl.atomic_add(accumulator + listed_ids, values, mask=in_split, sem="relaxed")
    tl.debug_barrier()
    sums = tl.load(accumulator + ids, cache_modifier=".cg")
    # The caller overwrites `accumulator` next.
    tl.debug_barrier()
    return sums
