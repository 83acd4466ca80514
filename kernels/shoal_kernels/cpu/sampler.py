"""Sampling without a sort. An item is a row of logits.

Each token has a cost: how far its logit is behind the best, over the temperature. A filter keeps the tokens whose rank
is within a bound, and finds that bound by bisection.
"""

import math

import numpy as np

from shoal_kernels import sampling
from shoal_kernels.cpu.emit import compiled
from shoal_kernels.cpu.target import LANES
from shoal_kernels.cpu.vector import (
    LOG2_E,
    any_at_most,
    exp2,
    lane_max,
    lane_sum,
    load,
    load_before,
    maximum,
    minimum,
    multiply_add,
    splat,
    store,
    where_at_most,
)
from shoal_kernels.cpu.view import View, carve, row
from shoal_kernels.sampling import LOGIT_LIMIT, NO_TOKEN, Logprobs, Setting

# The rows of the table of candidates. Ids are kept as float32, which is exact up to 16 million.
ID, COST, WEIGHT, RANK = range(4)
TABLE_ROWS = 4
IMPOSSIBLE = np.float32(LOGIT_LIMIT)
split_mix = compiled(sampling.split_mix)


@compiled
def sample(
    item: int,
    scratch: View,
    all_logits: View,
    vocab: int,
    slots: View,
    positions: View,
    all_settings: View,
    keys: View,
    bias_tokens: View,
    bias_values: View,
    mask_offsets: View,
    masks: View,
    tokens: View,
    all_ids: View,
    all_logprobs: View,
) -> None:
    slot, length = slots[item], positions[item] + 1
    logits, settings, history = row(all_logits, item), row(all_settings, slot), row(tokens, slot)
    ids, logprobs = row(all_ids, item), row(all_logprobs, item)
    table = carve(scratch, scratch, (vocab // LANES + 2) * LANES)

    if not _list_candidates(table, logits, vocab, 1.0):
        ids[0] = NO_TOKEN
        return
    if length < settings[Setting.PROMPT_LENGTH.value]:
        _report(table, vocab, history[length], settings, ids, logprobs)
        return

    temperature = settings[Setting.TEMPERATURE.value]
    scores = _adjust(table, logits, vocab, settings, row(bias_tokens, slot), row(bias_values, slot), history, length)
    if settings[Setting.MASKED.value]:
        scores = _mask(table, scores, vocab, row(masks, mask_offsets[slot] + length - 1))
    if not _list_candidates(table, scores, vocab, temperature if temperature else 1.0):
        ids[0] = NO_TOKEN
        return
    count = _filter(table, vocab, settings) if temperature else vocab
    chosen = _race(table, count, keys[slot], length - 1) if temperature else _first_best(row(table, COST))
    history[length] = ids[0] = int(row(table, ID)[chosen])

    if settings[Setting.LOGPROBS.value] == Logprobs.RAW.value:
        _list_candidates(table, logits, vocab, 1.0)
        count, chosen = vocab, ids[0]
    if settings[Setting.LOGPROBS.value]:
        _report(table, count, chosen, settings, ids, logprobs)


@compiled
def _list_candidates(table: View, scores: View, vocab: int, temperature: float) -> bool:
    """Lists every token with its cost. False if a score is NaN, or the best one is not finite."""
    peaks, poison = splat(-math.inf), splat(0.0)
    for i in range(0, vocab, LANES):
        values = load_before(scores, i, vocab, -math.inf)
        peaks, poison = maximum(peaks, values), multiply_add(maximum(values, 0.0), 0.0, poison)
    peak = lane_max(peaks)

    for i in range(LANES):
        row(table, ID)[i] = i
    lanes = load(row(table, ID), 0)
    for i in range(0, vocab, LANES):
        store(row(table, ID), i, lanes + i)
        store(
            row(table, COST),
            i,
            minimum((splat(peak) - load_before(scores, i, vocab, -math.inf)) / temperature, IMPOSSIBLE),
        )
    return lane_sum(poison) == 0 and math.isfinite(peak)


@compiled
def _adjust(
    table: View,
    logits: View,
    vocab: int,
    settings: View,
    bias_tokens: View,
    bias_values: View,
    history: View,
    length: int,
) -> View:
    """The logits after biases and penalties."""
    num_biases, prompt_length = int(settings[Setting.NUM_BIASES.value]), int(settings[Setting.PROMPT_LENGTH.value])
    repetition, presence = settings[Setting.REPETITION_PENALTY.value], settings[Setting.PRESENCE_PENALTY.value]
    frequency, share = settings[Setting.FREQUENCY_PENALTY.value], settings[Setting.SHARE_PENALTY.value]
    penalized = repetition != 0 or presence != 0 or frequency != 0 or share != 0
    if not (num_biases or penalized):
        return logits

    scores, in_history, in_output = row(table, RANK), row(table, WEIGHT), row(table, ID)
    for i in range(0, vocab, LANES):
        store(scores, i, load_before(logits, i, vocab, 0.0))
    for i in range(num_biases):
        scores[bias_tokens[i]] += bias_values[i]
    if not penalized:
        return scores

    for i in range(length):
        in_history[history[i]] = in_output[history[i]] = 0.0
    for i in range(length):
        in_history[history[i]] += 1
        in_output[history[i]] += i >= prompt_length
    for i in range(length):
        token = history[i]
        if in_history[token]:
            score = float(scores[token])
            if repetition:
                score = score * repetition if score < 0 else score / repetition
            score -= (
                presence * (in_output[token] > 0) + frequency * in_output[token] + share * in_history[token] / length
            )
            scores[token], in_history[token] = min(max(score, -LOGIT_LIMIT), LOGIT_LIMIT), 0.0
    return scores


@compiled
def _mask(table: View, scores: View, vocab: int, mask: View) -> View:
    masked = row(table, RANK)
    for i in range(0, vocab, LANES):
        store(masked, i, load_before(scores, i, vocab, 0.0) if mask[i // 32] else splat(-math.inf))
    for start in range(0, vocab, 32):
        # Most words allow all of their tokens or none.
        if mask[start // 32] not in (0, -1):
            for bit in range(min(32, vocab - start)):
                masked[start + bit] = masked[start + bit] if mask[start // 32] >> bit & 1 else np.float32(-math.inf)
    return masked


@compiled
def _filter(table: View, count: int, settings: View) -> int:
    """Narrows the candidates, and returns how many are left."""
    costs, weights, ranks = row(table, COST), row(table, WEIGHT), row(table, RANK)
    top_k, top_p = settings[Setting.TOP_K.value], settings[Setting.TOP_P.value]
    min_p, typical_p = settings[Setting.MIN_P.value], settings[Setting.TYPICAL_P.value]
    if top_k:
        for i in range(0, count, LANES):
            store(weights, i, splat(1.0))
        count = _keep_first(table, count, costs, top_k)
    if top_p:
        count = _keep_first(table, count, costs, top_p * _weigh(table, count))
    if min_p:
        count = _keep_within(table, count, costs, -math.log(min_p))
    if typical_p:
        total, weighted_costs = _weigh(table, count), splat(0.0)
        for i in range(0, count, LANES):
            weighted_costs = multiply_add(load_before(costs, i, count, 0.0), load(weights, i), weighted_costs)
        for i in range(0, count, LANES):
            surprise = load(costs, i) - lane_sum(weighted_costs) / total
            store(ranks, i, maximum(surprise, surprise * -1.0))
        count = _keep_first(table, count, ranks, typical_p * total)
    return count


@compiled
def _weigh(table: View, count: int) -> float:
    """Sets each candidate's weight, its probability relative to the best token's, and returns their sum."""
    totals = splat(0.0)
    for i in range(0, count, LANES):
        weights = exp2(load_before(row(table, COST), i, count, IMPOSSIBLE) * -LOG2_E)
        store(row(table, WEIGHT), i, weights)
        totals = totals + weights
    return lane_sum(totals)


@compiled
def _keep_first(table: View, count: int, ranks: View, target: float) -> int:
    """Keeps the candidates of lowest rank, up to the one with which their weights reach `target`, and its ties."""
    bound = np.float32(2)
    # A rough bound first leaves few candidates for the bisection to pass over.
    while bound < math.inf and not _reaches(table, count, ranks, bound, target):
        bound = np.float32(bound * 2 if bound < 256 else math.inf)
    count = _keep_within(table, count, ranks, bound)

    # Floats that are not negative are ordered as their bits are.
    low, high = 0, int(np.float32(bound).view(np.int32))
    while low < high:
        middle = (low + high) // 2
        if _reaches(table, count, ranks, np.int32(middle).view(np.float32), target):
            high = middle
        else:
            low = middle + 1
    return _keep_within(table, count, ranks, np.int32(high).view(np.float32))


@compiled
def _reaches(table: View, count: int, ranks: View, bound: float, target: float) -> bool:
    totals = splat(0.0)
    for i in range(0, count, LANES):
        totals = totals + where_at_most(load(ranks, i), bound, load_before(row(table, WEIGHT), i, count, 0.0))
    total = lane_sum(totals)
    return total >= target and total > 0


@compiled
def _keep_within(table: View, count: int, ranks: View, bound: float) -> int:
    kept = 0
    for start in range(0, count, LANES):
        if any_at_most(load(ranks, start), bound):
            for i in range(start, min(start + LANES, count)):
                if ranks[i] <= bound:
                    for column in range(TABLE_ROWS):
                        row(table, column)[kept] = row(table, column)[i]
                    kept += 1
    return kept


@compiled
def _first_best(costs: View) -> int:
    i = 0
    while not any_at_most(load(costs, i), 0.0):
        i += LANES
    while costs[i] > 0:
        i += 1
    return i


@compiled
def _race(table: View, count: int, key: int, position: int) -> int:
    _weigh(table, count)
    row_key = split_mix(np.uint64(key), np.uint64(position))
    winner, earliest = 0, math.inf
    for i in range(count):
        bits = split_mix(row_key, np.uint64(np.int64(row(table, ID)[i])))
        uniform, weight = (np.int64(bits >> np.uint64(32)) + 0.5) / 2**32, row(table, WEIGHT)[i]
        # -log(1 - u) is at least u, so nearly every token loses without a logarithm.
        if uniform < earliest * weight and -math.log1p(-uniform) < earliest * weight:
            winner, earliest = i, -math.log1p(-uniform) / weight
    return winner


@compiled
def _report(table: View, count: int, chosen: int, settings: View, ids: View, logprobs: View) -> None:
    costs, log_total = row(table, COST), math.log(_weigh(table, count))
    ids[0], logprobs[0] = int(row(table, ID)[chosen]), -costs[chosen] - log_total

    # Insertion into the short list of the cheapest, which few candidates get into.
    wanted, top_ids, top_costs = int(settings[Setting.TOP_LOGPROBS.value]), ids + 1, logprobs + 1
    for place in range(wanted):
        top_ids[place], top_costs[place] = NO_TOKEN, IMPOSSIBLE
    for start in range(0, count if wanted else 0, LANES):
        if any_at_most(load(costs, start), top_costs[wanted - 1]):
            for i in range(start, min(start + LANES, count)):
                place = wanted
                while place and costs[i] < top_costs[place - 1]:
                    place -= 1
                    if place + 1 < wanted:
                        top_ids[place + 1], top_costs[place + 1] = top_ids[place], top_costs[place]
                    top_ids[place], top_costs[place] = int(row(table, ID)[i]), costs[i]
    for place in range(wanted):
        top_costs[place] = -top_costs[place] - log_total
