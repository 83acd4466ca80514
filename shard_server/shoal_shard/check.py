"""Compares each kernel with `reference` at start-up, on the shard's own device and at the model's own shapes.

A GPU's kernels are compiled where they run, for a card and by a compiler that no test may have met. So this checks
both that they are right, and that a row's bits are the same at every size of step, which also compiles them all.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor

from shoal_kernels.backend import Batch, Epilogue, Experts, HeadNorms, Heads, Matrix, Routes
from shoal_kernels.texts import Sight, Texts
from shoal_shard.comparisons import CONTEXT_TOKENS, Comparisons, ExpertShapes, Form
from shoal_shard.decoder import LOGIT_ROWS
from shoal_shard.forward import Model, run_empty_step
from shoal_shard.place import Place
from shoal_shard.slots import Capacity

# A matrix with more outputs than this is taken for a head, which gets few rows at a time. Past about so many, it has
# the same kernels, so a check need not take the memory for the rest.
MAX_LAYER_OUTPUTS = 1 << 15
# A method of `Comparisons`, then its arguments.
Case = tuple[Callable[..., None], *tuple[Hashable, ...]]


class KernelCheck:
    """It does nothing for back ends but `cuda`."""

    def __init__(self, place: Place, capacity: Capacity) -> None:
        self._place, self._backend, self._capacity = place, place.backend, capacity
        self._is_needed = place.backend.name == "cuda"
        self._passed: set[Case] = set()

    def try_steps(self, models: Iterable[Model]) -> None:
        """Every rank must call this."""
        if self._is_needed:
            with self.watching():
                for model in models:
                    run_empty_step(model, self._capacity, rows=1)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Checks the kernels that the block calls, once it ends. Even if it fails: a faulty kernel may be why."""
        # The kernels passed at the first start, and now requests are waiting.
        if not self._is_needed or self._place.launch.is_recovery:
            yield
            return
        finder, cases = _CaseFinder(self._capacity), dict[Case, None]()

        def watched(name: str) -> Any:
            operation, find = getattr(self._backend, name), getattr(finder, name)

            def call(*arguments: Any, **options: Any) -> None:
                cases.update(dict.fromkeys(find(*arguments, **options)))
                operation(*arguments, **options)

            return call

        try:
            with patch.multiple(self._backend, **{name: watched(name) for name in dir(finder) if name[0] != "_"}):
                yield
        finally:
            for compare, *shapes in (case for case in cases if case not in self._passed):
                compare(Comparisons(self._backend, self._place.dtype), *shapes)
            self._passed.update(cases)


class _CaseFinder:
    """Takes the calls of a `Backend`, and gives the comparisons that stand for each."""

    def __init__(self, capacity: Capacity) -> None:
        self._max_rows, self._length = capacity.step_tokens, min(capacity.length, CONTEXT_TOKENS)
        self._norms_heads = False

    def embed(self, batch: Batch, table: Matrix, *_: object) -> Iterator[Case]:
        yield Comparisons.embed, Form.of(table)

    def norm(self, x: Tensor, *_: object) -> Iterator[Case]:
        yield Comparisons.norm, x.shape[1]

    def layer_norm(self, x: Tensor, *_: object) -> Iterator[Case]:
        yield Comparisons.layer_norm, x.shape[1]

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue = Epilogue.STORE) -> Iterator[Case]:
        form, max_rows = Form.of(matrix), self._max_rows
        if form.outputs > MAX_LAYER_OUTPUTS and not epilogue.gated:
            form, max_rows = form._replace(outputs=MAX_LAYER_OUTPUTS + form.outputs % 256), min(max_rows, LOGIT_ROWS)
        yield Comparisons.linear, form, epilogue, x.dtype, max_rows

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, heads: Heads, batch: Batch, cache: Tensor, norms: HeadNorms | None = None
    ) -> Iterable[Case]:
        """It is compared together with the `attend` that follows."""
        self._norms_heads = norms is not None
        return ()

    def attend(
        self, qkv: Tensor, scale: float, heads: Heads, batch: Batch, cache: Tensor, out: Tensor, window: int = 0
    ) -> Iterator[Case]:
        # A longer window would hide nothing of so short a context.
        yield Comparisons.attention, heads, self._length, min(window, self._length // 2), self._norms_heads, cache.dtype

    def attend_within(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, texts: Texts, sight: Sight, out: Tensor
    ) -> Iterator[Case]:
        _, heads, size = q.shape
        yield Comparisons.attend_within, heads, size, k.shape[1], self._length, sight.bias is not None, out.dtype

    def route(self, logits: Tensor, bias: Tensor | None, normalize: bool, out: Routes) -> Iterator[Case]:
        yield Comparisons.route, logits.shape[1], out.experts.shape[1], bias is not None, normalize

    def experts(
        self, x: Tensor, experts: Experts, routes: Routes, out: Tensor, epilogue: Epilogue = Epilogue.STORE
    ) -> Iterator[Case]:
        held = range(experts.first, experts.first + len(experts.down))
        for gate_up, down in zip(experts.gate_up, experts.down, strict=True):
            shapes = ExpertShapes(held, routes.experts.shape[1], Form.of(gate_up), Form.of(down), experts.activation)
            yield Comparisons.experts, shapes, epilogue, self._max_rows

    def add_parts(self, parts: Tensor, out: Tensor) -> Iterator[Case]:
        yield Comparisons.add_parts, len(parts), out.shape[1]

    def sample(self, logits: Tensor, *_: object) -> Iterator[Case]:
        yield Comparisons.sample, logits.shape[1]
