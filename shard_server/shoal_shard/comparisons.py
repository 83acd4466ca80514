"""One kernel at a time beside `reference`, on random inputs of given shapes. check.py says which shapes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle, islice
from typing import NamedTuple, Self

import torch
from torch import Tensor

from shoal_kernels.backend import PAGE_TOKENS, Backend, Batch, Epilogue, Experts, HeadNorms, Heads, Matrix, Routes, Rows
from shoal_kernels.quantized import Encoding, Quantized, Scheme
from shoal_kernels.reference import ReferenceBackend
from shoal_kernels.sampling import Choices, Logprobs, SamplingTable, Setting
from shoal_kernels.texts import Sight, pack_texts
from shoal_proto.errors import StartupError

# The reference is slow and takes memory, so it computes only this much of a large call, spread evenly.
COMPARED_ROWS, COMPARED_OUTPUTS = 32, 1024
# Experts take turns on this many weights, so that a check needs little memory.
UNLIKE_EXPERTS = 3
FEW_ROWS = 8
EPSILON = 0.1
# Long enough to cross pages, blocks and splits.
CONTEXT_TOKENS = 600
SAMPLINGS: list[dict[Setting, float]] = [
    {},
    {Setting.MASKED: 1},
    {Setting.PROMPT_LENGTH: CONTEXT_TOKENS},
    {Setting.TEMPERATURE: 1, Setting.NUM_BIASES: 2, Setting.REPETITION_PENALTY: 1.5, Setting.FREQUENCY_PENALTY: 1},
    {Setting.TEMPERATURE: 0.6, Setting.TOP_P: 0.9},
    {Setting.TEMPERATURE: 0.7, Setting.TOP_K: 50, Setting.TOP_P: 0.9, Setting.MIN_P: 0.01, Setting.TYPICAL_P: 0.9},
]


class Codes(NamedTuple):
    encoding: Encoding
    columns: int
    group_size: int
    has_zeros: bool = False
    ordered: bool = False


class Form(NamedTuple):
    """All of a matrix that decides which kernels it gets."""

    outputs: int
    inputs: int
    biased: bool = False
    # None if the weights are dense.
    codes: Codes | None = None

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        codes = None
        if scheme := matrix.scheme:
            columns = matrix.inputs if scheme.order is None else len(scheme.order)
            extras = scheme.zeros is not None, scheme.order is not None
            codes = Codes(scheme.encoding, columns, min(scheme.group_size, columns), *extras)
        return cls(matrix.outputs, matrix.inputs, matrix.bias is not None, codes)

    def __str__(self) -> str:
        return f"{self.codes.encoding.value if self.codes else 'dense'}, {self.outputs} x {self.inputs}"


class ExpertShapes(NamedTuple):
    held: range
    num_chosen: int
    gate_up: Form
    down: Form
    activation: Epilogue


class Comparisons:
    """Each method raises StartupError if its kernels are wrong, or give a row other bits in other company."""

    def __init__(self, backend: Backend, dtype: torch.dtype) -> None:
        self._backend, self._reference, self._dtype = backend, ReferenceBackend(backend.device), dtype
        self._generator = torch.Generator(backend.device).manual_seed(0)

    def embed(self, form: Form) -> None:
        table = self.random_weight(form._replace(outputs=FEW_ROWS - 3))
        batch = lone_batch(self._backend, range(FEW_ROWS), range(FEW_ROWS))
        outs = self._random(2, FEW_ROWS, form.inputs)
        for each, out in zip((self._backend, self._reference), outs, strict=True):
            each.embed(batch, each.pack(table, None), 2, out, 1.5)
        self._expect_close("embed", *outs)

    def norm(self, width: int) -> None:
        x, weight = self._random(4, width), self._random(width)
        # In place is how a block's result is normed.
        for select, in_place in [(None, False), (self._ints([3, 0, 3, 1]), False), (None, True)]:
            out, expected = x if in_place else torch.zeros_like(x, dtype=self._backend.operand_dtype), x.clone()
            self._reference.norm(x, weight, EPSILON, expected, select)
            self._backend.norm(x, weight, EPSILON, out, select)
            self._expect_close("norm", out, expected)

    def layer_norm(self, width: int) -> None:
        x, (weight, bias) = 5 + self._random(4, width), self._random(2, width)
        out, expected = torch.zeros_like(x, dtype=self._backend.operand_dtype), x.clone()
        self._reference.layer_norm(expected, weight, bias, EPSILON, expected)
        self._backend.layer_norm(x, weight, bias, EPSILON, out)
        self._expect_close("layer_norm", torch.cat([x, out]), expected.repeat(2, 1))

    def linear(self, form: Form, epilogue: Epilogue, operand: torch.dtype, max_rows: int) -> None:
        kernel, width = f"linear ({form})", form.outputs // (1 + epilogue.gated)
        weight, bias = self.random_weight(form), self._random(form.outputs) if form.biased else None
        x = self._random(max_rows, form.inputs, dtype=operand)
        # Such as a router that is stored in float32.
        if operand != self._backend.operand_dtype and isinstance(weight, Tensor):
            weight = weight.to(operand)
        is_activated = epilogue not in (Epilogue.STORE, Epilogue.ADD)
        start = self._random(max_rows, width, dtype=x.dtype if is_activated else torch.float32)

        compared = _spread_over(max_rows)
        # An odd stride meets every place in a tile.
        outputs = torch.arange(width - 1, -1, -(width // COMPARED_OUTPUTS | 1), device=x.device)
        kept = torch.cat([outputs, outputs + width]) if epilogue.gated else outputs
        expected = start[compared, outputs].float()
        sample = self._reference.pack(weight[kept], None if bias is None else bias[kept])
        self._reference.linear(x[compared], sample, expected, epilogue)
        matrix = self._backend.pack(weight, bias, gated=epilogue.gated)

        def last(rows: int) -> Tensor:
            out = start[-rows:].clone()
            self._backend.linear(x[-rows:].clone(), matrix, out, epilogue)
            return out

        self._expect_close(kernel, (whole := last(max_rows))[compared, outputs], expected, form)
        self._expect_same_among_fewer(kernel, last, whole)

    def route(self, num_experts: int, num_chosen: int, biased: bool, normalize: bool) -> None:
        # No two scores are so near that rounding could swap them.
        logits = self._random(FEW_ROWS, num_experts).argsort(1) * (4 / num_experts)
        bias = (self._random(num_experts) > 0).float() if biased else None
        routes, expected = (self._random_routes(FEW_ROWS, num_experts, num_chosen) for _ in range(2))
        self._backend.route(logits, bias, normalize, routes)
        self._reference.route(logits, bias, normalize, expected)
        if not torch.equal(routes.experts, expected.experts):
            self._fail("route", "chooses other experts than the reference")
        self._expect_close("route", routes.weights, expected.weights)

    def experts(self, shapes: ExpertShapes, epilogue: Epilogue, max_rows: int) -> None:
        held, num_chosen, gate_up, down, activation = shapes
        kernel = f"experts ({gate_up}; {down})"
        gate_ups, downs = ([self.random_weight(form) for _ in range(UNLIKE_EXPERTS)] for form in (gate_up, down))

        def joined(backend: Backend) -> Experts:
            def packed(weights: list[Tensor | Quantized], gated: bool) -> list[Matrix]:
                return list(islice(cycle([backend.pack(each, None, gated=gated) for each in weights]), len(held)))

            return backend.join(Experts(held.start, packed(gate_ups, True), packed(downs, False), activation))

        x = self._random(max_rows, gate_up.inputs, dtype=self._backend.operand_dtype)
        # Some rows also choose an expert that another shard holds.
        routes = self._random_routes(max_rows, max(held.stop + 1, num_chosen), num_chosen)
        start = self._random(*x.shape)

        def mixed(backend: Backend, experts: Experts, rows: slice) -> Tensor:
            part, chosen, shares, out = (
                each[rows].clone(memory_format=torch.contiguous_format)
                for each in (x, routes.experts, routes.weights, start)
            )
            backend.experts(part, experts, Routes(chosen, shares), out, epilogue)
            return out

        own, compared = joined(self._backend), _spread_over(max_rows)
        whole = mixed(self._backend, own, slice(None))
        self._expect_close(kernel, whole[compared], mixed(self._reference, joined(self._reference), compared), down)
        self._expect_same_among_fewer(kernel, lambda rows: mixed(self._backend, own, slice(-rows, None)), whole)

    def attention(
        self, heads: Heads, length: int, window: int = 0, normed: bool = False, cache_dtype: torch.dtype | None = None
    ) -> None:
        turns, gains = self._random(length, heads.size // 2), 1 + self._random(2, heads.size) / 4
        angles = torch.cat([turns.cos(), turns.sin()], dim=1)
        norms = HeadNorms(gains[0].clone(), gains[1].clone(), EPSILON) if normed else None
        qkv = self._random(length, (heads.queries + 2 * heads.kv) * heads.size)
        prompt, expected_qkv = lone_batch(self._backend, range(length), range(length)), qkv.clone()
        shape = prompt.pages.numel(), heads.kv, 2, PAGE_TOKENS, heads.size
        cache, expected_cache = (qkv.new_full(shape, math.nan, dtype=cache_dtype or self._dtype) for _ in range(2))
        self._backend.rotate_and_store(qkv, angles, heads, prompt, cache, norms)
        self._reference.rotate_and_store(expected_qkv, angles, heads, prompt, expected_cache, norms)
        queries = slice(heads.queries * heads.size)
        self._expect_close("rotate_and_store", qkv[:, queries], expected_qkv[:, queries])

        def attend(backend: Backend, qkv: Tensor, cache: Tensor, positions: range) -> Tensor:
            out = qkv.new_zeros((len(positions), heads.queries * heads.size), dtype=backend.operand_dtype)
            batch = lone_batch(self._backend, range(length), positions)
            backend.attend(qkv[list(positions)], heads.size**-0.5, heads, batch, cache, out, window)
            return out

        whole = attend(self._backend, qkv, cache, range(length))
        compared = range(length)[_spread_over(length)]
        expected = attend(self._reference, expected_qkv, expected_cache, compared)
        self._expect_close("attend", whole[list(compared)], expected)
        for positions in (range(length - 1, length), range(length // 2, length // 2 + min(8, length // 2))):
            part = attend(self._backend, qkv, cache, positions)
            self._expect_same("attend", part, whole[list(positions)], "when decoded and in a prompt")

    def attend_within(
        self, num_heads: int, size: int, num_kv_heads: int, length: int, biased: bool, out_dtype: torch.dtype
    ) -> None:
        lengths = [3, length]
        qkv = [self._random(sum(lengths), heads, size) for heads in (num_heads, num_kv_heads, num_kv_heads)]
        sight = Sight(bias=self._random(num_heads, 2 * max(lengths) - 1) if biased else None)

        def attend(backend: Backend, lengths: list[int]) -> Tensor:
            q, k, v = (each[-sum(lengths) :].clone() for each in qkv)
            out = torch.zeros_like(q, dtype=out_dtype if backend is self._backend else torch.float32)
            backend.attend_within(q, k, v, size**-0.5, pack_texts(lengths, backend.device), sight, out)
            return out.flatten(1)

        together = attend(self._backend, lengths)
        self._expect_close("attend_within", together, attend(self._reference, lengths))
        alone = attend(self._backend, [length])
        self._expect_same("attend_within", alone, together[-length:], "in a lone text and after another")

    def add_parts(self, count: int, width: int) -> None:
        parts, (out, expected) = self._random(count, 4, width), self._random(2, 4, width)
        self._reference.add_parts(parts, expected.copy_(out))
        self._backend.add_parts(parts, out)
        self._expect_close("add_parts", out, expected)

    def sample(self, vocab: int) -> None:
        count, device = len(SAMPLINGS), self._backend.device
        reported = {Setting.LOGPROBS: Logprobs.RAW, Setting.TOP_LOGPROBS: 2}
        settings = [[float((each | reported).get(setting, 0)) for setting in Setting] for each in SAMPLINGS]
        keys, biased = torch.arange(count, device=device), self._ints([[0, vocab - 1]] * count)
        masks = self._ints([-2] * count), self._ints([[-0x0F0F0F10] * -(-vocab // 32)])
        table = SamplingTable(torch.tensor(settings, device=device), keys, biased, self._random(count, 2), *masks)
        logits, rows = 3 * self._random(count, vocab), Rows(self._ints(list(range(count))), self._ints([2] * count))
        out, expected = (Choices(self._ints([[0] * 3] * count), self._random(count, 3)) for _ in range(2))
        self._backend.sample(logits, rows, table, self._ints([[1, 0, 1, 0]] * count), out)
        self._reference.sample(logits, rows, table, self._ints([[1, 0, 1, 0]] * count), expected)
        if not torch.equal(out.ids, expected.ids):
            self._fail("sample", "chooses other tokens than the reference")
        self._expect_close("sample", out.logprobs, expected.logprobs)

    def random_weight(self, form: Form) -> Tensor | Quantized:
        """One that keeps the size of its input."""
        outputs, inputs, layout = form.outputs, form.inputs, form.codes
        if layout is None:
            return self._random(outputs, inputs, dtype=self._dtype).mul_(inputs**-0.5)
        encoding, device, generator = layout.encoding, self._backend.device, self._generator

        def below(limit: int, *shape: int, dtype: torch.dtype = torch.uint8) -> Tensor:
            return torch.randint(limit, shape, generator=generator, dtype=dtype, device=device)

        count, groups = 2**encoding.bits, (outputs, math.ceil(layout.columns / layout.group_size))
        codes = below(count, outputs, layout.columns)
        if encoding.is_float:
            # Two codes are not numbers.
            codes.masked_fill_(codes & 0x7F == 0x7F, 0)
        scheme = Scheme(
            encoding,
            layout.group_size,
            scales=self._random(*groups) * (3 / count / inputs**0.5),
            zeros=below(count, *groups) if layout.has_zeros else None,
            table=5 * self._random(count) if encoding is Encoding.TABLE4 else None,
            order=below(inputs, layout.columns, dtype=torch.int32) if layout.ordered else None,
        )
        return Quantized(codes, scheme, inputs)

    def _random_routes(self, rows: int, num_experts: int, num_chosen: int) -> Routes:
        chosen = self._random(rows, num_experts).argsort(1)[:, :num_chosen]
        return Routes(chosen.int().contiguous(), self._random(*chosen.shape))

    def _random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=dtype, device=self._backend.device)

    def _ints(self, values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._backend.device)

    def _expect_close(self, kernel: str, actual: Tensor, expected: Tensor, form: Form | None = None) -> None:
        """Each row may be off by a few roundings of the operands, relative to its largest value."""
        tolerance = max(1e-4, 4 * torch.finfo(self._backend.operand_dtype).eps)
        if form and form.codes and form.codes.encoding is Encoding.W8A8:
            tolerance = torch.finfo(torch.float8_e4m3fn).eps / 2
        errors = (actual - expected).abs().amax(1) / expected.abs().amax(1).clamp(min=1e-6)
        if not (error := float(errors.max())) <= tolerance:
            self._fail(kernel, f"differs from the reference by {error:.2g}, where {tolerance:.2g} is allowed")

    def _expect_same_among_fewer(self, kernel: str, last: Callable[[int], Tensor], whole: Tensor) -> None:
        """`last` computes only so many of the last rows."""
        for rows in (rows for rows in self._backend.row_buckets if rows < len(whole)):
            self._expect_same(kernel, last(rows), whole[-rows:], f"among {rows} rows and among {len(whole)}")

    def _expect_same(self, kernel: str, first: Tensor, second: Tensor, cases: str) -> None:
        if not torch.equal(first, second):
            self._fail(
                kernel, f"gives a row different bits {cases}, by up to {float((first - second).abs().max()):.2g}"
            )

    def _fail(self, kernel: str, fault: str) -> None:
        raise StartupError(
            f"On {self._backend.device}, the {self._backend.name} back end's kernel {kernel} {fault}. "
            "Please report this. Until it is fixed, --backend reference serves without these kernels."
        )


def lone_batch(backend: Backend, tokens: Sequence[int], positions: range) -> Batch:
    """Some rows of one sequence, whose pages run backwards."""
    ints = partial(torch.tensor, dtype=torch.int32, device=backend.device)
    spans = [*range(0, len(positions), backend.span_rows), len(positions)]
    pages = range(math.ceil(len(tokens) / PAGE_TOKENS))[::-1]
    return Batch(Rows(ints([0] * len(positions)), ints(positions)), ints(spans), ints([tokens]), ints([pages]))


def _spread_over(rows: int) -> slice:
    return slice(None, None, math.ceil(rows / COMPARED_ROWS))
