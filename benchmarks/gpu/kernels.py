"""Each kernel alone, at the large models' shapes: is it right, and how near the card's limits does it run?"""

import math
from functools import cached_property, partial
from typing import NamedTuple
from unittest import mock

import torch
from gpu.limits import peaks_of, seconds_for

from shoal_kernels.backend import PAGE_TOKENS, Batch, Epilogue, Experts, Heads, Routes, Rows
from shoal_kernels.cuda import CudaBackend, open_card
from shoal_kernels.quantized import Encoding
from shoal_kernels.sampling import Choices, SamplingTable, Setting
from shoal_shard.comparisons import CONTEXT_TOKENS, Codes, Comparisons, ExpertShapes, Form
from shoal_shard.decoder import LOGIT_ROWS
from shoal_shard.families import architecture_of
from shoal_shard.quantization.rounding import INT4_GROUP_SIZE, INT8_GROUP_SIZE


class Product(NamedTuple):
    name: str
    form: Form
    epilogue: Epilogue = Epilogue.STORE


class Rig:
    """A back end at one model's shapes."""

    def __init__(self, bench, name):
        self.bench, self.name, self.context = bench, name, bench.model(name).context_tokens
        self.model = model = architecture_of(bench.model(name))
        self.card = open_card(bench.device)
        self.heads = heads = Heads(
            model.num_heads, model.num_kv_heads, model.head_size, model.num_heads // model.num_kv_heads, 0
        )
        self.backend = CudaBackend(self.card, bench.dtype, heads.group)
        self.compare, hidden = Comparisons(self.backend, bench.dtype), model.hidden_size
        width = model.mixture.width if model.mixture else model.mlp_size
        self.mlp = [
            Product("gate and up", Form(2 * width, hidden), model.activation),
            Product("down", Form(hidden, width), Epilogue.ADD),
        ]
        self.products = [
            Product("qkv", Form((heads.queries + 2 * heads.kv) * heads.size, hidden)),
            Product("attention output", Form(hidden, heads.queries * heads.size), Epilogue.ADD),
            *self.mlp,
            Product("head", Form(model.vocab_size, hidden)),
        ]
        self.row_counts = [1] if bench.rehearsal else [1, 32, 256, bench.step_rows]
        # Calls in one graph. They take turns on copies of their inputs, which the L2 cache could otherwise hold.
        self.repeats, self.copies = (1, 1) if bench.rehearsal else (32, 16)

    @cached_property
    def peaks(self):
        return peaks_of(self.bench.device)

    def max_rows(self, product):
        return min(self.bench.step_rows, LOGIT_ROWS) if product.name == "head" else self.bench.step_rows

    def random(self, *shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device=self.bench.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.bench.device)

    def seconds(self, calls):
        """For one call, replayed from a graph as in a step."""

        def repeated():
            for index in range(self.repeats):
                calls[index % len(calls)]()

        repeated()
        return seconds_for(self.bench.device, self.card.capture(repeated)) / self.repeats

    def report(self, what, calls, num_bytes=0, operations=0, note=""):
        seconds = self.seconds(calls)
        shares = num_bytes / seconds / self.peaks.bytes_per_s, operations / seconds / self.peaks.operations_per_s
        bandwidth, compute = (f"{share:.0%}" if share else "" for share in shares)
        print(f"{f'{self.name} {what}':<47}{seconds * 1e6:>10.1f}{bandwidth:>11}{compute:>9}  {note}")

    def matrices(self, product, count=None):
        weight = self.compare.random_weight(product.form)
        pack = partial(self.backend.pack, weight, None, gated=product.epilogue.gated)
        return [pack() for _ in range(count or min(self.copies, math.ceil((256 << 20) / pack().nbytes)))]

    def quantized(self, product, encoding, *layout):
        form = product.form._replace(codes=Codes(encoding, product.form.inputs, *layout))
        return product._replace(name=f"{product.name}, {encoding.value}", form=form)

    @property
    def timed_products(self):
        """Dense, and for the largest model the MLP's as `--quantize` makes them."""
        forms = [(Encoding.INT8, INT8_GROUP_SIZE), (Encoding.TABLE4, INT4_GROUP_SIZE)]
        mlp = self.mlp if self.name == self.bench.large_models[0] else []
        return [*self.products, *(self.quantized(product, *form) for form in forms for product in mlp)]

    def products_by(self, matrices, product, rows):
        """The input, and a call for each matrix."""
        gated, x = product.epilogue.gated, self.random(rows, product.form.inputs, dtype=self.bench.dtype)
        out = self.random(rows, product.form.outputs // (1 + gated), dtype=x.dtype if gated else torch.float32)
        return x, [partial(self.backend.linear, x, matrix, out, product.epilogue) for matrix in matrices]


def check(bench):
    """The comparisons of the start-up check, one at a time and with no model loaded."""
    for name in [*bench.large_models, bench.large_mixture, bench.large_windowed]:
        rig = Rig(bench, name)
        for kernel, compare, *shapes in _cases(rig):
            with bench.attempt(f"{name} {kernel}"):
                compare(*shapes)


def _cases(rig):
    model, compare, (gate_up, down), length = rig.model, rig.compare, rig.mlp, min(rig.context, CONTEXT_TOKENS)
    # The encodings that only checkpoints bring, and that no server here will meet.
    downs = [down, rig.quantized(down, Encoding.INT4, 128, True, True), rig.quantized(down, Encoding.FP8, 128)]
    if rig.card.chip.capability >= 89:
        downs += [rig.quantized(down, Encoding.W8A8, size) for size in (128, down.form.inputs)]
    downs = downs if rig.name in (rig.bench.large_models[0], rig.bench.large_mixture) else downs[:1]
    yield "embed", compare.embed, Form(model.vocab_size, model.hidden_size)
    yield "norm", compare.norm, model.hidden_size
    for each in [*rig.products, *downs[1:]]:
        yield f"linear ({each.name})", compare.linear, each.form, each.epilogue, rig.bench.dtype, rig.max_rows(each)
    for window in {0, min(model.window.tokens, length // 2) if model.window else 0}:
        yield f"attention, window {window}", compare.attention, rig.heads, length, window, bool(model.names.head_norms)
    if rig.card.chip.capability >= 89:
        yield "attention, fp8 KV cache", compare.attention, rig.heads, length, 0, False, torch.float8_e4m3fn
    if mixture := model.mixture:
        yield "route", compare.route, mixture.num_experts, mixture.num_chosen, False, mixture.normalize
        for each in downs:
            held = range(mixture.num_experts)
            shapes = ExpertShapes(held, mixture.num_chosen, gate_up.form, each.form, model.activation)
            yield f"experts ({each.name})", compare.experts, shapes, Epilogue.ADD, rig.bench.step_rows
    yield "add_parts", compare.add_parts, 3, model.hidden_size
    yield "sample", compare.sample, model.vocab_size


def time_all(bench):
    for name in bench.large_models:
        rig = Rig(bench, name)
        print(f"{f'Of {rig.peaks}:':<47}{'microsec.':>10}{'bandwidth':>11}{'compute':>9}")
        for part in (time_products, time_attention, time_rows, time_chaining):
            with bench.attempt(f"{name} {part.__name__}"):
                part(rig)
    with bench.attempt(f"{bench.large_mixture} time_experts"):
        time_experts(Rig(bench, bench.large_mixture))


def time_products(rig):
    for product in rig.timed_products:
        matrices = rig.matrices(product)
        for rows in (rows for rows in rig.row_counts if rows <= rig.max_rows(product)):
            x, calls = rig.products_by(matrices, product, rows)
            out, note = x.new_empty(rows, product.form.outputs), ""
            if not product.form.codes:
                theirs = rig.seconds([partial(torch.mm, x, matrix.data.T, out=out) for matrix in matrices])
                note = f"torch.mm {theirs * 1e6:.1f}"
            operations = 2 * rows * product.form.outputs * product.form.inputs
            rig.report(f"linear ({product.name}), {rows} rows", calls, matrices[0].nbytes, operations, note)


def time_experts(rig):
    backend, mixture, hidden = rig.backend, rig.model.mixture, rig.model.hidden_size
    gate_up, down = (rig.matrices(product, mixture.num_experts) for product in rig.mlp)
    experts = backend.join(Experts(0, gate_up, down, rig.model.activation))
    for rows in rig.row_counts:
        x, out = rig.random(rows, hidden, dtype=rig.bench.dtype), rig.random(rows, hidden)
        shape, logits = (rows, mixture.num_chosen), rig.random(rows, mixture.num_experts)
        routings = [Routes(backend.zeros(shape, torch.int32), rig.random(*shape)) for _ in range(rig.copies)]
        rig.report(f"route, {rows} rows", [partial(backend.route, logits, None, True, routings[0])])
        for routes in routings:
            backend.route(logits.normal_(), None, True, routes)
        num_bytes = len(routings[0].experts.unique()) * (gate_up[0].nbytes + down[0].nbytes)
        calls = [partial(backend.experts, x, experts, routes, out) for routes in routings]
        rig.report(f"experts, {rows} rows", calls, num_bytes, 6 * math.prod(shape) * hidden * mixture.width)


def time_attention(rig):
    heads, backend = rig.heads, rig.backend
    angles = rig.random(rig.context, heads.size)
    # Sequences, the rows of each, and its length.
    cases = [(1, 1, 200), (1, 1, 8000), (32, 1, 2000), (256, 1, 200), (1, 2048, 8000)]
    for count, rows, length in [(1, 1, 20)] if rig.bench.rehearsal else cases:
        used = math.ceil(length / PAGE_TOKENS)
        pages = backend.zeros((count, math.ceil(rig.context / PAGE_TOKENS)), torch.int32)
        pages[:, :used] = torch.randperm(count * used).view(count, used).to(pages)
        places = Rows(rig.ints(sorted([*range(count)] * rows)), rig.ints([*range(length - rows, length)] * count))
        spans = [slot * rows + first for slot in range(count) for first in range(0, rows, backend.span_rows)]
        batch = Batch(places, rig.ints([*spans, count * rows]), None, pages)
        shape = count * used, heads.kv, 2, PAGE_TOKENS, heads.size
        caches = [rig.random(*shape, dtype=rig.bench.dtype) for _ in range(min(rig.copies, 4))]
        qkv = rig.random(count * rows, (heads.queries + 2 * heads.kv) * heads.size)
        out = rig.random(count * rows, heads.queries * heads.size, dtype=rig.bench.dtype)

        calls = [partial(backend.attend, qkv, heads.size**-0.5, heads, batch, cache, out) for cache in caches]
        operations = 4 * out.numel() * (length - rows / 2)
        rig.report(f"attend, {count} x {rows} rows of {length}", calls, caches[0].nbytes, operations)
        rotate = partial(backend.rotate_and_store, qkv, angles / 4, heads, batch, caches[0])
        rig.report(f"rotate_and_store, {len(qkv)} rows", [rotate])


def time_rows(rig):
    backend, hidden = rig.backend, rig.model.hidden_size
    for rows in rig.row_counts:
        x, out = rig.random(rows, hidden), rig.random(rows, hidden, dtype=rig.bench.dtype)
        rig.report(f"norm, {rows} rows", [partial(backend.norm, x, x[0], 1e-5, out)], x.nbytes + out.nbytes)
    # On random logits, a low temperature gives a peaked distribution, as a trained model's is.
    top_p, flat = ({Setting.TEMPERATURE: temperature, Setting.TOP_P: 0.9} for temperature in (0.2, 1))
    for name, given in {
        "greedy": {},
        "temperature": {Setting.TEMPERATURE: 1},
        "top-p": top_p,
        "flat top-p": flat,
    }.items():
        for rows in {1, min(rig.row_counts[-1], LOGIT_ROWS)}:
            settings = torch.tensor([[float(given.get(each, 0)) for each in Setting]] * rows, device=backend.device)
            slots, tokens = rig.ints(list(range(rows))), rig.ints([[0, 0]] * rows)
            table = SamplingTable(settings, slots.long(), tokens, rig.random(rows, 2), slots, tokens)
            logits, out = rig.random(rows, rig.model.vocab_size), Choices(tokens.clone(), rig.random(rows, 2))
            call = partial(backend.sample, logits, Rows(slots, slots * 0), table, tokens, out)
            rig.report(f"sample ({name}), {rows} rows", [call])


def time_chaining(rig):
    """What programmatic dependent launch is worth, on a layer's products for one row."""
    products = [rig.products_by(rig.matrices(product), product, 1)[1] for product in rig.products[:-1]]
    calls = [each[turn % len(each)] for turn in range(rig.copies) for each in products]
    rig.report("a layer's products, on average", calls)
    with mock.patch.dict(rig.card.options, launch_pdl=False, CHAINED=False):
        rig.report("the same, unchained", calls)
