"""Attention inside whole texts, one text at a time."""

import torch
from torch import Tensor

from shoal_kernels.texts import Sight, Texts

# Scores are made for this many queries at a time, so that memory grows only with a text's length.
BLOCK_QUERIES = 256


def attend_within(q: Tensor, k: Tensor, v: Tensor, scale: float, texts: Texts, sight: Sight, out: Tensor) -> None:
    kv_head = torch.arange(q.shape[1], device=q.device) // (q.shape[1] // k.shape[1])
    by_text = (each.transpose(0, 1).split(list(texts.lengths), dim=1) for each in (q, k, v, out))
    for queries, keys, values, results in zip(*by_text, strict=True):
        positions, keys, values = torch.arange(keys.shape[1], device=q.device), keys[kv_head], values[kv_head]
        for block in positions.split(BLOCK_QUERIES):
            scores, distances = queries[:, block] @ keys.mT * scale, block[:, None] - positions
            if sight.bias is not None:
                scores += sight.bias[:, sight.bias.shape[1] // 2 + distances]
            scores.masked_fill_((distances > sight.before) | (-distances > sight.after), -torch.inf)
            results[:, block] = torch.softmax(scores, dim=-1) @ values
