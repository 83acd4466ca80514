"""Turns each operation into launches of Triton kernels, and replays the steps that were recorded.

No operation allocates memory or waits for the card. Triton compiles a kernel again when an integer or an address
changes in its divisibility by 16, so each kernel names the arguments that vary from step to step.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from shoal_kernels.backend import Batch, Epilogue, Experts, HeadNorms, Heads, Matrix, Reading, Routes, Rows
from shoal_kernels.cuda import attention, fp8, mixture, packed, rowwise, sampler, text_attention
from shoal_kernels.cuda.attention_launch import AttentionLauncher
from shoal_kernels.cuda.card import Card
from shoal_kernels.cuda.gemm import GemmLauncher
from shoal_kernels.cuda.rowwise import ROW_BLOCK
from shoal_kernels.quantized import Encoding, Quantized
from shoal_kernels.sampling import Choices, SamplingTable
from shoal_kernels.texts import Sight, Texts

# For the states of attention's splits, the sampler's planes, the experts' products, and inputs in a matrix's own order.
SCRATCH_BYTES = 400 << 20


class CudaBackend:
    name = "cuda"
    step_rows = 2048
    busy_rows = 1024
    row_buckets: tuple[int, ...] = (
        *(1, 2, 4, 8, 16, 24, 32, 48),
        *range(64, 256, 32),
        *range(256, 512, 64),
        *range(512, step_rows + 1, 128),
    )
    steps_ahead = 1

    def __init__(self, card: Card, dtype: torch.dtype, query_group: int) -> None:
        """`dtype` is that of the weights and the KV cache. Spans are sized for `query_group` heads on each KV head."""
        self.device, self.operand_dtype, self._card = card.device, dtype, card
        self.span_rows = max(1, (128 if dtype.itemsize == 2 else 16) // query_group)
        self._scratch = torch.empty(SCRATCH_BYTES // 4, dtype=torch.float32, device=self.device)
        self._gemm, self._attention = GemmLauncher(card), AttentionLauncher(card, self._scratch, self.span_rows)
        self._recordings: dict[Hashable, Callable[[], None]] = {}

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None, *, gated: bool = False) -> Matrix:
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        if isinstance(weight, Quantized):
            words, scheme = packed.pack(weight, self.device)
            return Matrix(words, bias, *weight.shape, scheme)
        data = torch.empty(weight.shape, dtype=weight.dtype, device=self.device).copy_(weight)
        return Matrix(data, bias, len(data), data.shape[1])

    def join(self, experts: Experts) -> Experts:
        return mixture.join(experts)

    def write(self, target: Tensor, source: Tensor) -> None:
        self._card.write(target, source)

    def read(self, *tensors: Tensor) -> Reading:
        return self._card.read(tensors)

    def record(self, key: Hashable, operations: Callable[[], None]) -> None:
        # Kernels are compiled and loaded on their first launch, which a capture does not allow.
        operations()
        self._recordings[key] = self._card.capture(operations)

    def run(self, key: Hashable, operations: Callable[[], None]) -> None:
        self._recordings.get(key, operations)()

    def run_mixed(self, key: Hashable, operations: Callable[[], None]) -> None:
        operations()

    def call(self, function: Callable[[], object]) -> None:
        function()

    def embed(self, batch: Batch, table: Matrix, first_token: int, out: Tensor, scale: float = 1.0) -> None:
        rows, width = out.shape
        tokens = batch.rows.slots, batch.rows.positions, *_strided(batch.tokens)
        arguments = *tokens, *_strided(table.data), first_token, table.outputs, float(scale), *_strided(out), width
        grid = rows, cdiv(width, ROW_BLOCK)
        self._card.launch(rowwise.embed, grid, *arguments, **packed.arguments_of(table.scheme), BLOCK=ROW_BLOCK)

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, select: Tensor | None = None) -> None:
        rows, width = out.shape
        arguments = *_strided(x), select, weight, float(epsilon), *_strided(out), width
        self._card.launch(rowwise.norm, (rows,), *arguments, **_whole_row(width))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor) -> None:
        rows, width = x.shape
        arguments = *_strided(x), weight, bias, float(epsilon), *_strided(out), width
        self._card.launch(rowwise.layer_norm, (rows,), *arguments, **_whole_row(width))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue = Epilogue.STORE) -> None:
        scheme = matrix.scheme
        if scheme and scheme.encoding is Encoding.W8A8:
            max_rows = len(self._scratch) // fp8.count_scratch_floats(matrix.inputs)
            for part, part_out in zip(x.split(max_rows), out.split(max_rows), strict=True):
                values, row_scales = fp8.quantize_activations(self._card, part, self._scratch)
                self._gemm.launch(values, row_scales, matrix, part_out, epilogue)
        elif scheme and scheme.order is not None:
            scratch, width = self._scratch.view(x.dtype), len(scheme.order)
            max_rows = len(scratch) // width
            for part, part_out in zip(x.split(max_rows), out.split(max_rows), strict=True):
                ordered, grid = scratch[: len(part) * width].view(-1, width), (len(part), cdiv(width, ROW_BLOCK))
                self._card.launch(rowwise.reorder, grid, *_strided(part), scheme.order, ordered, width, BLOCK=ROW_BLOCK)
                self._gemm.launch(ordered, None, matrix, part_out, epilogue)
        else:
            self._gemm.launch(x, None, matrix, out, epilogue)

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, heads: Heads, batch: Batch, cache: Tensor, norms: HeadNorms | None = None
    ) -> None:
        half = next_power_of_2(heads.size // 2)
        heads_at_once = min(max(ROW_BLOCK // half, 1), next_power_of_2(heads.queries + 2 * heads.kv))
        self._card.launch(
            attention.rotate_and_store,
            (len(qkv), cdiv(heads.queries + 2 * heads.kv, heads_at_once)),
            *(*_strided(qkv), angles, batch.rows.slots, batch.rows.positions, *_strided(batch.pages), cache),
            *((norms.query, norms.key, float(norms.epsilon)) if norms else (None, None, None)),
            QUERIES=heads.queries,
            KV=heads.kv,
            SIZE=heads.size,
            HEADS=heads_at_once,
            HALF=half,
        )

    def attend(
        self, qkv: Tensor, scale: float, heads: Heads, batch: Batch, cache: Tensor, out: Tensor, window: int = 0
    ) -> None:
        self._attention.launch(qkv, scale, heads, batch, cache, out, window)

    def attend_within(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, texts: Texts, sight: Sight, out: Tensor
    ) -> None:
        text_attention.launch(self._card, self.operand_dtype, q, k, v, scale, texts, sight, out)

    def route(self, logits: Tensor, bias: Tensor | None, normalize: bool, out: Routes) -> None:
        (rows, count), choices = logits.shape, out.experts.shape[1]
        arguments = *_strided(logits), count, bias, out.experts, out.weights
        constants = {"NORMALIZE": normalize, "CHOICES": choices, "BLOCK": next_power_of_2(count)}
        self._card.launch(mixture.route, (rows,), *arguments, **constants, num_warps=1)

    def experts(
        self, x: Tensor, experts: Experts, routes: Routes, out: Tensor, epilogue: Epilogue = Epilogue.STORE
    ) -> None:
        assert isinstance(experts, mixture.JoinedExperts)
        mixture.launch(self._card, self._scratch, x, experts, routes, out, epilogue)

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        rowwise.launch_add_parts(self._card, parts, out, accumulate=True)

    def sample(self, logits: Tensor, rows: Rows, table: SamplingTable, tokens: Tensor, out: Choices) -> None:
        sampler.launch_sampler(self._card, self._scratch, logits, rows, table, tokens, out)


def _strided(matrix: Tensor) -> tuple[Tensor, int]:
    return matrix, matrix.stride(0)


def _whole_row(width: int) -> dict[str, int]:
    block = next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
