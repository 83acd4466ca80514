"""Every operation as its equation, in float32.

PyTorch picks its order of summation by a tensor's shape. To be batch-invariant, nothing here shows it the batch's:
rows go through one at a time, or in blocks of a fixed size.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shoal_kernels.backend import (
    MIN_ROUTED_WEIGHT,
    PAGE_TOKENS,
    Batch,
    Epilogue,
    Experts,
    HeadNorms,
    Heads,
    Matrix,
    Reading,
    Routes,
    Rows,
)
from shoal_kernels.quantized import Encoding, Quantized, quantize_to_fp8, saturate_to
from shoal_kernels.reference import text_attention
from shoal_kernels.reference.sampler import sample_row
from shoal_kernels.sampling import Choices, SamplingTable
from shoal_kernels.texts import Sight, Texts

BLOCK_ROWS = 16


class ReferenceBackend:
    name = "reference"
    operand_dtype = torch.float32
    span_rows = 64
    step_rows = busy_rows = 512
    row_buckets: tuple[int, ...] = ()
    steps_ahead = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # Unlike torch, NumPy takes its zeros from the system without writing them.
        untouched = np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)
        return torch.from_numpy(untouched).view(dtype)

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None, *, gated: bool = False) -> Matrix:
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        if isinstance(weight, Tensor):
            return Matrix(weight.to(self.device, copy=True), bias, len(weight), weight.shape[1])
        codes = weight.codes.to(self.device, copy=True)
        if weight.scheme.encoding.bits == 4:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        tensors = {name: part for name, part in vars(weight.scheme).items() if isinstance(part, Tensor)}
        copies: dict[str, Any] = {name: part.to(self.device, copy=True) for name, part in tensors.items()}
        return Matrix(codes, bias, *weight.shape, replace(weight.scheme, **copies))

    def join(self, experts: Experts) -> Experts:
        return experts

    def write(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def read(self, *tensors: Tensor) -> Reading:
        return Reading(tensors)

    def record(self, key: Hashable, operations: Callable[[], None]) -> None:
        pass

    def run(self, key: Hashable, operations: Callable[[], None]) -> None:
        operations()

    def run_mixed(self, key: Hashable, operations: Callable[[], None]) -> None:
        operations()

    def call(self, function: Callable[[], object]) -> None:
        function()

    def embed(self, batch: Batch, table: Matrix, first_token: int, out: Tensor, scale: float = 1.0) -> None:
        index = batch.tokens[batch.rows.slots, batch.rows.positions] - first_token
        inside = (index >= 0) & (index < table.outputs)
        out.zero_()
        out[inside] = _weight_rows(table, index[inside]) * scale

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, select: Tensor | None = None) -> None:
        for row, result in zip(x if select is None else x[select], out, strict=True):
            result.copy_(_normed(row, weight, epsilon))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor) -> None:
        for row, result in zip(x, out, strict=True):
            result.copy_(row.copy_(F.layer_norm(row, row.shape, weight, bias, epsilon)))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue = Epilogue.STORE) -> None:
        weight = _weight_rows(matrix, slice(None))
        if matrix.scheme and matrix.scheme.encoding is Encoding.W8A8:
            values, scales = quantize_to_fp8(x)
            x = values.float() * scales
        blocks = F.pad(x.float(), (0, 0, 0, -len(x) % BLOCK_ROWS)).split(BLOCK_ROWS)
        product = torch.cat([F.linear(block, weight, matrix.bias) for block in blocks])[: len(x)]
        match epilogue:
            case Epilogue.STORE:
                out.copy_(product)
            case Epilogue.ADD:
                out.add_(product)
            case Epilogue.GELU:
                for row, result in zip(product, out, strict=True):
                    result.copy_(F.gelu(row))
            case Epilogue.SWIGLU | Epilogue.GEGLU:
                for gate, projection, result in zip(*product.chunk(2, dim=1), out, strict=True):
                    opened = F.silu(gate) if epilogue is Epilogue.SWIGLU else F.gelu(gate, approximate="tanh")
                    result.copy_(opened * projection)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, heads: Heads, batch: Batch, cache: Tensor, norms: HeadNorms | None = None
    ) -> None:
        slots, positions = batch.rows.slots, batch.rows.positions
        queries, keys, values = _split_heads(qkv, heads)
        if norms:
            for query, key in zip(queries, keys, strict=True):
                query.copy_(_normed(query, norms.query, norms.epsilon))
                key.copy_(_normed(key, norms.key, norms.epsilon))
        cos, sin = angles[positions, None].chunk(2, dim=-1)

        def rotated(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        queries.copy_(rotated(queries))
        pages, places = batch.pages[slots, positions // PAGE_TOKENS], positions % PAGE_TOKENS
        cache[pages, :, 0, places] = saturate_to(rotated(keys), cache.dtype)
        cache[pages, :, 1, places] = saturate_to(values, cache.dtype)

    def attend(
        self, qkv: Tensor, scale: float, heads: Heads, batch: Batch, cache: Tensor, out: Tensor, window: int = 0
    ) -> None:
        queries = _split_heads(qkv, heads)[0]
        kv_head = (torch.arange(heads.queries, device=self.device) + heads.offset) // heads.group
        rows = zip(queries, batch.rows.slots.tolist(), batch.rows.positions.tolist(), out, strict=True)
        for query, slot, position, result in rows:
            first_page, hidden = divmod(max(0, position + 1 - window) if window else 0, PAGE_TOKENS)
            pages = cache[batch.pages[slot, first_page : position // PAGE_TOKENS + 1]]
            seen = slice(hidden, position + 1 - first_page * PAGE_TOKENS)
            keys, values = pages.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, kv_head, seen].float()
            weights = torch.softmax(query[:, None] @ keys.mT * scale, dim=-1)
            result.copy_((weights @ values).flatten())

    def attend_within(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, texts: Texts, sight: Sight, out: Tensor
    ) -> None:
        text_attention.attend_within(q, k, v, scale, texts, sight, out)

    def route(self, logits: Tensor, bias: Tensor | None, normalize: bool, out: Routes) -> None:
        for row, experts, weights in zip(logits, out.experts, out.weights, strict=True):
            chances = row.softmax(0)
            ranking = (chances if bias is None else chances + bias).argsort(descending=True, stable=True)
            chosen = chances[experts.copy_(ranking[: len(experts)])]
            weights.copy_(chosen / chosen.sum().clamp(min=MIN_ROUTED_WEIGHT) if normalize else chosen)

    def experts(
        self, x: Tensor, experts: Experts, routes: Routes, out: Tensor, epilogue: Epilogue = Epilogue.STORE
    ) -> None:
        results = out.new_zeros((*routes.experts.shape, out.shape[1]))
        for number, (gate_up, down) in enumerate(zip(experts.gate_up, experts.down, strict=True), experts.first):
            rows, choices = torch.where(routes.experts == number)
            if len(rows):
                activated, result = out.new_empty((len(rows), down.inputs)), out.new_empty((len(rows), down.outputs))
                self.linear(x[rows], gate_up, activated, experts.activation)
                self.linear(activated, down, result)
                results[rows, choices] = result * routes.weights[rows, choices, None]
        if epilogue is Epilogue.STORE:
            out.zero_()
        self.add_parts(results.transpose(0, 1), out)

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        for part in parts:
            out.add_(part)

    def sample(self, logits: Tensor, rows: Rows, table: SamplingTable, tokens: Tensor, out: Choices) -> None:
        for row, (slot, position) in enumerate(zip(rows.slots.tolist(), rows.positions.tolist(), strict=True)):
            sample_row(logits[row], slot, position, table, tokens[slot], Choices(out.ids[row], out.logprobs[row]))


def _normed(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def _weight_rows(matrix: Matrix, rows: Tensor | slice) -> Tensor:
    data, scheme = matrix.data[rows], matrix.scheme
    if scheme is None:
        return data.float()
    codes = torch.stack([data & 15, data >> 4], dim=2).flatten(1) if scheme.encoding.bits == 4 else data
    zeros = None if scheme.zeros is None else scheme.zeros[rows]
    return Quantized(codes, replace(scheme, scales=scheme.scales[rows], zeros=zeros), matrix.inputs).dequantize()


def _split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, ...]:
    return qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], dim=1)
