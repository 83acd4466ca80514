"""Turns each operation into a call of a kernel, and records a step's calls so that they replay without Python."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from shoal_kernels.backend import Batch, Epilogue, Experts, HeadNorms, Heads, Matrix, Reading, Routes, Rows
from shoal_kernels.cpu import attention, encoder, linear, pages, rowwise, sampler, sync, target, text_attention
from shoal_kernels.cpu import experts as grouped
from shoal_kernels.cpu.arena import Arena
from shoal_kernels.cpu.entry import Argument, Kernel, encode_call, optional
from shoal_kernels.cpu.packing import Panels, pack
from shoal_kernels.cpu.tape import NotRepeatableError, Tape
from shoal_kernels.cpu.team import Program, Team
from shoal_kernels.quantized import Quantized
from shoal_kernels.sampling import Choices, SamplingTable
from shoal_kernels.texts import Sight, Texts

# Holds the sampler's table for a vocabulary of a million, or a span of 128 heads of size 256. Touched only as used.
SCRATCH_BYTES = 17 << 20
MAX_RECORDINGS = 512


class CpuBackend:
    name = "cpu"
    device = torch.device("cpu")
    span_rows = attention.SPAN_ROWS
    step_rows = 512
    row_buckets: tuple[int, ...] = ()
    steps_ahead = 0

    def __init__(self, dtype: torch.dtype, num_threads: int) -> None:
        """`dtype` is that of the weights, and of the KV cache unless it is fp8."""
        self.operand_dtype = dtype if dtype == torch.bfloat16 and target.BF16_DOT else torch.float32
        # More cores add arithmetic faster than they add bandwidth.
        self.busy_rows = max(32, 4 * num_threads)
        self._arena, self._num_threads = Arena(), num_threads
        self._scratch = self.zeros((num_threads, SCRATCH_BYTES), torch.uint8)
        self._team = Team([block.data_ptr() for block in self._scratch])
        self._spares: dict[Hashable, Tensor] = {}
        self._recordings: OrderedDict[Hashable, list[Callable[[], object]]] = OrderedDict()
        self._recording: list[Callable[[], object]] | None = None
        self._tape = Tape()
        self._pending: list[tuple[int, int, list[int]]] = []

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._arena.zeros(shape, dtype)

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None, *, gated: bool = False) -> Matrix:
        return pack(weight, bias, gated, self.operand_dtype, self._arena)

    def join(self, experts: Experts) -> Experts:
        operand, (gate_up, down) = self.operand_dtype, cast(list[list[Panels]], [experts.gate_up, experts.down])
        return grouped.Banks(
            **vars(experts),
            gate_up_bank=grouped.Bank(gate_up, experts.activation, operand, operand),
            down_bank=grouped.Bank(down, Epilogue.STORE, operand, torch.float32),
        )

    def write(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def read(self, *tensors: Tensor) -> Reading:
        return Reading(tensors)

    def record(self, key: Hashable, operations: Callable[[], None]) -> None:
        self._recordings[key] = self._record(operations)
        if len(self._recordings) > MAX_RECORDINGS:
            self._recordings.popitem(last=False)

    def run(self, key: Hashable, operations: Callable[[], None]) -> None:
        if key not in self._recordings:
            self.record(key, operations)
        self._recordings.move_to_end(key)
        for part in self._recordings[key]:
            part()

    def run_mixed(self, key: Hashable, operations: Callable[[], None]) -> None:
        if self._tape.is_worth_recording(key):
            try:
                with torch.inference_mode():
                    self.run(key, partial(self._tape.follow, operations, self.call))
                return
            except NotRepeatableError:
                self._tape.give_up()
        operations()

    def call(self, function: Callable[[], object]) -> None:
        self._flush()
        self._perform(function)

    def embed(self, batch: Batch, table: Matrix, first_token: int, out: Tensor, scale: float = 1.0) -> None:
        assert isinstance(table, Panels)
        tokens = batch.rows.slots, batch.rows.positions, batch.tokens, first_token, table.outputs
        any_row = self._spare("any row", 1, 2 * table.steps, self.operand_dtype)
        self._launch(linear.embed, out.shape[0], *tokens, any_row, *table.arguments, float(scale), out, table.inputs)

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, select: Tensor | None = None) -> None:
        rows, width = out.shape
        self._launch(rowwise.norm, rows, x, *optional(select, torch.int32), weight, epsilon, out, width)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor) -> None:
        self._launch(encoder.layer_norm, len(x), x, weight, bias, float(epsilon), out, x.shape[1])

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue = Epilogue.STORE) -> None:
        assert isinstance(matrix, Panels)
        rows, threads = out.shape[0], self._num_threads
        if (order := matrix.order) is not None:
            x, unordered = self._spare("ordered", rows, len(order), x.dtype), x
            self._launch(rowwise.reorder, rows, unordered, order, x, len(order))
        items = linear.num_items(rows, matrix.data.shape[0], threads)
        self._launch(linear.linear, items, *linear.arguments_of(x, matrix, out, epilogue, threads))

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, heads: Heads, batch: Batch, cache: Tensor, norms: HeadNorms | None = None
    ) -> None:
        places = batch.rows.slots, batch.rows.positions, batch.pages, cache
        sizes = heads.queries, heads.kv, heads.size
        norming = (norms.query, norms.key, float(norms.epsilon), True) if norms else (angles, angles, 0.0, False)
        self._launch(pages.rotate_and_store, qkv.shape[0], qkv, qkv.shape[0], angles, *places, *sizes, *norming)

    def attend(
        self, qkv: Tensor, scale: float, heads: Heads, batch: Batch, cache: Tensor, out: Tensor, window: int = 0
    ) -> None:
        spans = batch.spans.shape[0] - 1
        places = batch.spans, spans, batch.rows.slots, batch.rows.positions, batch.pages, cache
        sizes = heads.queries, heads.size, heads.group, heads.offset
        self._launch(attention.attend, spans * heads.kv, qkv, scale, *places, *sizes, window, out)

    def attend_within(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, texts: Texts, sight: Sight, out: Tensor
    ) -> None:
        self._launch(text_attention.attend_within, *text_attention.arguments(q, k, v, scale, texts, sight, out))

    def route(self, logits: Tensor, bias: Tensor | None, normalize: bool, out: Routes) -> None:
        (rows, count), routes = logits.shape, (out.experts, out.weights, out.experts.shape[1])
        self._launch(grouped.route, rows, logits, count, *optional(bias), normalize, *routes)

    def experts(
        self, x: Tensor, experts: Experts, routes: Routes, out: Tensor, epilogue: Epilogue = Epilogue.STORE
    ) -> None:
        assert isinstance(experts, grouped.Banks)
        (rows, choices), count, threads = routes.experts.shape, len(experts.down), self._num_threads
        places, runs = self._spare("places", rows, choices, torch.int32), self._spare("runs", 1 + count, 3, torch.int32)
        self._launch(grouped.sort, 1, routes.experts, rows * choices, experts.first, count, places, runs)
        for bank, is_sorted in (experts.gate_up_bank, False), (experts.down_bank, True):
            if not is_sorted or bank.orders is not None:
                width = bank.matrices[0].inputs if bank.orders is None else bank.orders.shape[1]
                x, source = self._spare("gathered", rows * choices, width, x.dtype), x
                chosen = routes.experts, places, experts.first, *optional(bank.orders, torch.int32)
                self._launch(grouped.gather, rows, source, is_sorted, *chosen, x)
            product = self._spare(bank.epilogue, rows * choices, bank.width, bank.out_dtype)
            share = -(-min(count, rows * choices) * bank.panels // threads)
            self._launch(grouped.multiply, threads * share, x, bank.calls, runs, bank.panels, threads, share, product)
            x = product
        self._launch(grouped.combine, rows, x, places, routes.weights, epilogue is Epilogue.ADD, out)

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        self._launch(rowwise.add_parts, out.shape[0], parts, parts.shape[0], out, out.shape[1])

    def sample(self, logits: Tensor, rows: Rows, table: SamplingTable, tokens: Tensor, out: Choices) -> None:
        count, vocab = logits.shape
        results = tokens, out.ids, out.logprobs
        self._launch(sampler.sample, count, logits, vocab, rows.slots, rows.positions, *table, *results)

    def meet(self, arrivals: Tensor, rank: int) -> None:
        """Waits for the other processes that share `arrivals`, in which each has a row."""
        self._launch(sync.meet, 1, arrivals, rank, arrivals.shape[0])

    def _spare(self, use: Hashable, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Room for an operand that lasts one operation. Recordings keep its address, so it is never freed."""
        shape = 1 << (rows - 1).bit_length(), width
        if (key := (use, shape, dtype)) not in self._spares:
            self._spares[key] = self.zeros(shape, dtype)
        return self._spares[key]

    def _launch(self, kernel: Kernel, items: int, *arguments: Argument) -> None:
        entry, words = encode_call(kernel, arguments)
        self._pending.append((entry, items, words))
        if self._recording is None:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            program, self._pending = Program(self._pending), []
            self._perform(partial(self._team.run, program))

    def _perform(self, part: Callable[[], object]) -> None:
        if self._recording is None:
            part()
        else:
            self._recording.append(part)

    def _record(self, operations: Callable[[], None]) -> list[Callable[[], object]]:
        self._recording = []
        try:
            operations()
            self._flush()
            return self._recording
        finally:
            self._recording, self._pending = None, []
