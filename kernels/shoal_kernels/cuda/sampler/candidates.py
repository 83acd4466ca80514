"""Finds the tokens that top-k, top-p, min-p and typical-p keep, without a sort.

A token's rank is its score's distance from a center, as the bits of that float32: they are ordered as the distances
are. Each filter keeps the ranks up to a bound. The chunk summaries give an upper limit of that bound, the tokens within
the limit are compacted into a candidate list in order of id, and the exact bound is searched for in that list.

Threads read candidates that other threads wrote, so every function that writes them ends with a barrier.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from shoal_kernels.cuda.sampler.layout import CHUNK_TOKENS, count_chunks
from shoal_kernels.cuda.sampler.scores import LIMIT, get_max_score, load_scores, scale_logits

# How many tokens or candidates one loop iteration reads.
BLOCK = tl.constexpr(2048)
# The ranks that one pass of a search tests, with a single reduction.
PIVOTS = tl.constexpr(4)
# A token at a distance of LIMIT is impossible.
MAX_RANK = tl.constexpr(int(np.float32(LIMIT.value).view(np.int32)) - 1)
# A search of the summaries stops within 1/64 of the distance that it searches for.
CHUNK_RESOLUTION = tl.constexpr(1 << 17)


class Distribution(NamedTuple):
    """A row's raw or adjusted logits. A token's score is `scale_logits(logit, max_logit, temperature)`."""

    logits: tl.tensor  # a pointer
    vocab_size: tl.tensor
    max_logit: tl.tensor
    temperature: tl.tensor
    max_score: tl.tensor
    chunk_scores: tl.tensor  # [CHUNKS]: each chunk's highest score


@triton.jit
def build_distribution(logits, vocab_size, chunk_maxima, max_logit, temperature):
    chunk_scores = scale_logits(chunk_maxima, max_logit, temperature)
    return Distribution(logits, vocab_size, max_logit, temperature, get_max_score(max_logit, temperature), chunk_scores)


@triton.jit
def load_token_scores(distribution, ids):
    logits = load_scores(distribution.logits, ids, distribution.vocab_size)
    return scale_logits(logits, distribution.max_logit, distribution.temperature)


@triton.jit
def load_summaries(distribution, summaries):
    chunks = tl.arange(0, distribution.chunk_scores.shape[0])
    return tl.load(summaries + chunks, mask=chunks < count_chunks(distribution.vocab_size), other=0.0)


@triton.jit
def load_chunk_masses(distribution, exp_sums):
    """Each chunk's probability mass, in units of the most probable token's."""
    return tl.exp(distribution.chunk_scores - distribution.max_score) * load_summaries(distribution, exp_sums)


@triton.jit
def find_top_k_limit(distribution, top_k):
    """A rank that none of the `top_k` most probable tokens exceeds."""
    return _search_bound(_count_chunks_within, (_rank_chunks(distribution),), top_k, CHUNK_RESOLUTION)


@triton.jit
def collect_filtered(distribution, buffers, params):
    """Lists candidates and returns their count. Those that a filter removes have a score of -LIMIT.

    `distribution` has a temperature, so its highest score is 0.
    """
    chunk_masses = load_chunk_masses(distribution, buffers.exp_sums)
    mass, min_p_bound = tl.sum(chunk_masses, 0), tl.minimum(_compute_ranks(tl.log(params.min_p), 0.0), MAX_RANK)
    if params.top_k != 0:
        # Not `min_p_bound`: top-p needs the mass of all top-k tokens.
        limit = find_top_k_limit(distribution, params.top_k)
    elif params.top_p != 0:
        summaries = _rank_chunks(distribution), tl.exp(distribution.chunk_scores), chunk_masses
        limit = _search_bound(_underestimate_mass_within, summaries, params.top_p * mass, CHUNK_RESOLUTION)
        limit = tl.minimum(limit, min_p_bound)
    else:
        limit = min_p_bound

    scores, count = buffers.candidate_scores, collect_candidates(distribution, buffers, limit)
    if params.top_k != 0:
        _filter_candidates(scores, count, 0.0, params.top_k, True)
        mass, _ = compute_mass_and_mean(scores, count)
    if params.top_p != 0:
        _filter_candidates(scores, count, 0.0, params.top_p * mass, False)
    if params.min_p != 0:
        _remove_beyond(scores, count, 0.0, min_p_bound)
    if params.typical_p != 0:
        mass, mean = compute_mass_and_mean(scores, count)
        _filter_candidates(scores, count, mean, params.typical_p * mass, False)
    return count


@triton.jit
def compute_mass_and_mean(scores, count):
    """The sum of exp(score) over the candidates, and the mean score under those weights."""
    masses, moments = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        values = tl.maximum(load_scores(scores, start + tl.arange(0, BLOCK), count), -LIMIT)
        masses += tl.exp(values)
        moments += tl.exp(values) * values
    mass = tl.sum(masses, 0)
    return mass, tl.sum(moments, 0) / mass


@triton.jit
def _compute_ranks(scores, center):
    return tl.abs(scores - center).to(tl.int32, bitcast=True)


@triton.jit
def _rank_chunks(distribution):
    return _compute_ranks(distribution.chunk_scores, distribution.max_score)


@triton.jit
def _search_bound(measure: tl.constexpr, arguments, target, RESOLUTION: tl.constexpr):
    """The lowest rank at which `measure` reaches `target`, or MAX_RANK. It is too high by less than RESOLUTION."""
    low, width = tl.full((), 0, tl.int32), tl.full((), MAX_RANK + 1, tl.int32)
    while width > RESOLUTION:
        width = tl.cdiv(width, PIVOTS + 1)
        pivots = low + width * (1 + tl.arange(0, PIVOTS)) - 1
        totals = tl.sum(measure(pivots[:, None], *arguments), 1)
        low += width * tl.sum(((totals < target) | (totals == 0)).to(tl.int32), 0)
    return tl.minimum(low + width - 1, MAX_RANK)


@triton.jit
def _count_chunks_within(pivots, chunk_ranks):
    return tl.where(chunk_ranks[None, :] <= pivots, 1.0, 0.0)


@triton.jit
def _underestimate_mass_within(pivots, chunk_ranks, max_masses, chunk_masses):
    """The mass of each chunk's best token or, if more, the chunk's mass less the most that can be beyond the pivot."""
    max_beyond = (CHUNK_TOKENS - 1) * tl.exp(-pivots.to(tl.float32, bitcast=True))
    within = tl.maximum(max_masses[None, :], chunk_masses[None, :] - max_beyond)
    return tl.where(chunk_ranks[None, :] <= pivots, within, 0.0)


@triton.jit
def _measure_candidates_within(pivots, first_block, scores, count, center, by_count):
    """Blocks are loaded one iteration early, so a list of one block stays in registers for the whole search."""
    totals, next_block = tl.zeros((PIVOTS, BLOCK), tl.float32), first_block
    for end in range(BLOCK, count + BLOCK, BLOCK):
        values, next_block = next_block, load_scores(scores, end + tl.arange(0, BLOCK)[None, :], count)
        totals += tl.where(_compute_ranks(values, center) <= pivots, tl.where(by_count, 1.0, tl.exp(values)), 0.0)
    return totals


@triton.jit
def _filter_candidates(scores, count, center, target, by_count):
    """Keeps the lowest ranks until their count or their mass reaches `target`, with any ties."""
    first_block = load_scores(scores, tl.arange(0, BLOCK)[None, :], count)
    bound = _search_bound(_measure_candidates_within, (first_block, scores, count, center, by_count), target, 1)
    _remove_beyond(scores, count, center, bound)


@triton.jit
def _remove_beyond(scores, count, center, bound):
    for start in range(0, count, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        is_beyond = _compute_ranks(load_scores(scores, indices, count), center) > bound
        tl.store(scores + indices, -LIMIT, mask=is_beyond & (indices < count))
    tl.debug_barrier()


@triton.jit
def collect_candidates(distribution, buffers, limit):
    """Lists the scores and ids of the tokens whose rank is at most `limit`, and returns their count."""
    is_selected = _rank_chunks(distribution) <= limit
    offsets, chunk_count = _compute_compact_offsets(is_selected)
    tl.store(buffers.candidate_chunks + offsets, tl.arange(0, is_selected.shape[0]), mask=is_selected)
    # This also ends all reads of an earlier candidate list.
    tl.debug_barrier()

    count = tl.full((), 0, tl.int32)
    for start in range(0, chunk_count * CHUNK_TOKENS, BLOCK):
        indices = start + tl.arange(0, BLOCK)
        # Entries past the end of the list read as a chunk beyond the vocabulary.
        is_listed = indices // CHUNK_TOKENS < chunk_count
        chunks = tl.load(buffers.candidate_chunks + indices // CHUNK_TOKENS, mask=is_listed, other=is_selected.shape[0])
        ids = chunks * CHUNK_TOKENS + indices % CHUNK_TOKENS
        scores = load_token_scores(distribution, ids)
        is_candidate = _compute_ranks(scores, distribution.max_score) <= limit
        destinations, added_count = _compute_compact_offsets(is_candidate)
        tl.store(buffers.candidate_scores + count + destinations, scores, mask=is_candidate)
        tl.store(buffers.candidate_ids + count + destinations, ids, mask=is_candidate)
        count += added_count
    tl.debug_barrier()
    return count


@triton.jit
def _compute_compact_offsets(is_kept):
    """Each kept element's index among those kept, and their count."""
    flags = is_kept.to(tl.int32)
    return tl.cumsum(flags, 0) - 1, tl.sum(flags, 0)
