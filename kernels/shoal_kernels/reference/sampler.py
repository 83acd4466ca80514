"""Sampling by sorting, one row at a time."""

import math

import numpy as np
import torch
from torch import Tensor

from shoal_kernels.sampling import LOGIT_LIMIT, NO_TOKEN, Choices, Logprobs, SamplingTable, Setting, split_mix


def sample_row(logits: Tensor, slot: int, position: int, table: SamplingTable, tokens: Tensor, out: Choices) -> None:
    settings = table.settings[slot].tolist()
    length = position + 1
    if not logits.max().isfinite():
        out.ids[0] = NO_TOKEN
        return
    if length < settings[Setting.PROMPT_LENGTH]:
        _report(logits, int(tokens[length]), settings, out)
        return

    biased = slice(int(settings[Setting.NUM_BIASES]))
    scores = logits.index_add(0, table.bias_tokens[slot, biased], table.bias_values[slot, biased])
    scores = _penalize(scores, tokens[:length], settings)
    if settings[Setting.MASKED]:
        mask, ids = table.masks[table.mask_offsets[slot] + position], torch.arange(len(scores), device=scores.device)
        scores = scores.masked_fill(mask[ids // 32] >> ids % 32 & 1 == 0, -math.inf)
        if not scores.max().isfinite():
            out.ids[0] = NO_TOKEN
            return
    if temperature := settings[Setting.TEMPERATURE]:
        scores = _filter(((scores - scores.max()) / temperature).clamp(min=-LOGIT_LIMIT), settings)
        token = int((scores.double() + _gumbel_noise(int(table.keys[slot]), position, scores)).argmax())
    else:
        token = int(scores.argmax())

    tokens[length] = out.ids[0] = token
    if settings[Setting.LOGPROBS]:
        _report(logits if settings[Setting.LOGPROBS] == Logprobs.RAW else scores, token, settings, out)


def _penalize(scores: Tensor, history: Tensor, settings: list[float]) -> Tensor:
    in_history = torch.bincount(history, minlength=len(scores))
    in_output = torch.bincount(history[int(settings[Setting.PROMPT_LENGTH]) :], minlength=len(scores))
    if penalty := settings[Setting.REPETITION_PENALTY]:
        scores = torch.where(in_history > 0, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    scores = scores - settings[Setting.PRESENCE_PENALTY] * (in_output > 0)
    scores = scores - settings[Setting.FREQUENCY_PENALTY] * in_output
    scores = scores - settings[Setting.SHARE_PENALTY] * in_history / len(history)
    return scores.clamp(-LOGIT_LIMIT, LOGIT_LIMIT)


def _filter(scores: Tensor, settings: list[float]) -> Tensor:
    if top_k := settings[Setting.TOP_K]:
        scores = _keep_first(scores, -scores, torch.ones_like(scores), top_k)
    if top_p := settings[Setting.TOP_P]:
        scores = _keep_first(scores, -scores, scores.softmax(0), top_p)
    if min_p := settings[Setting.MIN_P]:
        scores = scores.masked_fill(scores < math.log(min_p), -LOGIT_LIMIT)
    if typical_p := settings[Setting.TYPICAL_P]:
        probabilities = scores.softmax(0)
        scores = _keep_first(scores, (scores - probabilities @ scores).abs(), probabilities, typical_p)
    return scores


def _keep_first(scores: Tensor, ranks: Tensor, weights: Tensor, target: float) -> Tensor:
    """Keeps the tokens of lowest rank, up to the one with which their weights reach `target`, and its ties."""
    ranked, order = ranks.sort()
    last = int((weights[order].double().cumsum(0)[:-1] < target).sum())
    return scores.masked_fill(ranks > ranked[last], -LOGIT_LIMIT)


def _gumbel_noise(key: int, position: int, like: Tensor) -> Tensor:
    row_key = split_mix(np.array([key]).view(np.uint64), np.array([position], np.uint64))
    bits = split_mix(row_key, np.arange(len(like), dtype=np.uint64))
    uniform = ((bits >> np.uint64(32)) + 0.5) / 2**32
    return torch.from_numpy(-np.log(-np.log1p(-uniform))).to(like.device)


def _report(scores: Tensor, token: int, settings: list[float], out: Choices) -> None:
    logprobs = scores.log_softmax(0).clamp(min=-LOGIT_LIMIT)
    out.ids[0], out.logprobs[0] = token, logprobs[token]
    top = scores.argsort(descending=True, stable=True)[: int(settings[Setting.TOP_LOGPROBS])]
    top = top[logprobs[top] > -LOGIT_LIMIT]
    out.ids[1:] = NO_TOKEN
    out.ids[1 : 1 + len(top)], out.logprobs[1 : 1 + len(top)] = top, logprobs[top]
