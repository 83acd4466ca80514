"""The sampler's second kernel: chooses each row's token from the chunk summaries, and reports its logprobs."""

import triton
import triton.language as tl

from shoal_kernels import sampling
from shoal_kernels.cuda.chain import wait_for_turn
from shoal_kernels.cuda.sampler.candidates import (
    BLOCK,
    build_distribution,
    collect_candidates,
    collect_filtered,
    compute_mass_and_mean,
    find_top_k_limit,
    load_chunk_masses,
    load_summaries,
    load_token_scores,
)
from shoal_kernels.cuda.sampler.layout import (
    CHUNK_TOKENS,
    PROCESSED,
    RAW,
    adjusts_logits,
    count_chunks,
    get_row_buffers,
    has_filters,
    load_row_params,
)
from shoal_kernels.cuda.sampler.scores import INFINITY, LIMIT, add_gumbel_noise, load_row_key, load_scores

NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
MAX_INDEX = tl.constexpr(2**31 - 1)


@triton.jit(
    do_not_specialize=["first_row", "slots", "positions", "tokens_stride", "all_ids", "all_logprobs", "output_stride"]
)
def select_tokens(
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
    all_ids,
    all_logprobs,
    output_stride,
    CHUNKS: tl.constexpr,
    CHAINED: tl.constexpr,
):
    """One program for each row. CHUNKS is the row's chunk count, rounded up to a power of two."""
    wait_for_turn(CHAINED)
    row = (first_row + tl.program_id(0)).to(tl.int64)
    params = load_row_params(row, slots, positions, settings)
    buffers = get_row_buffers(scratch, tl.program_id(0), vocab_size)
    raw_logits, next_token = all_logits + row * logits_stride, tokens + params.slot * tokens_stride + params.length
    ids, logprobs = all_ids + row * output_stride, all_logprobs + row * output_stride
    chunks, chunk_count = tl.arange(0, CHUNKS), count_chunks(vocab_size)

    maxima = load_scores(buffers.raw_maxima, chunks, chunk_count)
    maximum = tl.max(maxima, 0)
    if tl.abs(maximum) == INFINITY:
        tl.store(ids, NO_TOKEN)
        return

    logits, candidate_count = raw_logits, tl.full((), 0, tl.int32)
    if params.length < params.prompt_length:
        token = tl.load(next_token)
    else:
        if adjusts_logits(params):
            logits, maxima = buffers.adjusted_logits, load_scores(buffers.maxima, chunks, chunk_count)
            maximum = tl.max(maxima, 0)
        if maximum == -INFINITY:
            tl.store(ids, NO_TOKEN)
            return
        distribution = build_distribution(logits, vocab_size, maxima, maximum, params.temperature)
        if has_filters(params):
            candidate_count = collect_filtered(distribution, buffers, params)
            token = _draw_from_candidates(buffers, candidate_count, load_row_key(keys, params))
        else:
            token = _draw_from_chunks(distribution, buffers, load_row_key(keys, params))
        tl.store(next_token, token)
    tl.store(ids, token)

    if params.logprobs != 0:
        temperature, chunk_exp_sums = params.temperature, buffers.exp_sums
        if params.logprobs == RAW:
            logits, maxima = raw_logits, load_scores(buffers.raw_maxima, chunks, chunk_count)
            maximum, temperature, chunk_exp_sums = tl.max(maxima, 0), tl.zeros((), tl.float32), buffers.raw_exp_sums
        reported = build_distribution(logits, vocab_size, maxima, maximum, temperature)
        if has_filters(params) & (params.logprobs == PROCESSED):
            mass, _ = compute_mass_and_mean(buffers.candidate_scores, candidate_count)
        else:
            mass = tl.sum(load_chunk_masses(reported, chunk_exp_sums), 0)
            if params.top_logprobs != 0:
                candidate_count = collect_candidates(reported, buffers, find_top_k_limit(reported, params.top_logprobs))
        _report_logprobs(reported, tl.log(mass), token, buffers, candidate_count, params.top_logprobs, ids, logprobs)


@triton.jit
def _find_first_max(values, indices):
    maximum = tl.max(values, 0)
    return maximum, tl.min(tl.where(values == maximum, indices, MAX_INDEX), 0)


@triton.jit
def _draw_from_chunks(distribution, buffers, row_key):
    """The argmax, with Gumbel noise if there is a temperature: first among the chunks, then within the best one."""
    chunk_scores = distribution.chunk_scores
    if distribution.temperature != 0:
        chunk_scores += load_summaries(distribution, buffers.gumbel_maxima)
    _, chunk = _find_first_max(chunk_scores, tl.arange(0, chunk_scores.shape[0]))
    ids = chunk * CHUNK_TOKENS + tl.arange(0, CHUNK_TOKENS)
    scores = load_token_scores(distribution, ids)
    if distribution.temperature != 0:
        scores = add_gumbel_noise(scores, ids, row_key)
    _, token = _find_first_max(scores, ids)
    return token


@triton.jit
def _draw_from_candidates(buffers, count, row_key):
    best_scores, best_ids = tl.full((BLOCK,), -INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        ids = tl.load(buffers.candidate_ids + indices, mask=indices < count, other=0)
        scores = add_gumbel_noise(load_scores(buffers.candidate_scores, indices, count), ids, row_key)
        best_scores, best_ids = tl.maximum(scores, best_scores), tl.where(scores > best_scores, ids, best_ids)
    _, token = _find_first_max(best_scores, best_ids)
    return token


@triton.jit
def _find_next_best(scores, count, last_score, last_index):
    """The score and index that follow the given ones, by descending score and then by ascending index."""
    best_scores, best_indices = tl.full((BLOCK,), -INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        values = load_scores(scores, indices, count)
        is_better = (values > best_scores) & ((values < last_score) | ((values == last_score) & (indices > last_index)))
        best_scores, best_indices = tl.where(is_better, values, best_scores), tl.where(is_better, indices, best_indices)
    return _find_first_max(best_scores, best_indices)


@triton.jit
def _report_logprobs(distribution, log_mass, token, buffers, candidate_count, top_count, ids, logprobs):
    """Stores the logprob of `token`, then the ids and logprobs of the `top_count` best candidates."""
    tl.store(logprobs, tl.maximum(load_token_scores(distribution, token) - distribution.max_score - log_mass, -LIMIT))
    score, index = tl.full((), INFINITY, tl.float32), tl.full((), -1, tl.int32)
    for column in range(1, 1 + top_count):
        score, index = _find_next_best(buffers.candidate_scores, candidate_count, score, index)
        logprob = tl.maximum(score - distribution.max_score - log_mass, -LIMIT)
        tl.store(ids + column, tl.where(logprob > -LIMIT, tl.load(buffers.candidate_ids + index), NO_TOKEN))
        tl.store(logprobs + column, logprob)
