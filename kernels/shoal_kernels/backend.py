"""The operations that a model is made of. Each back end implements them all, and none inherits from another.

Every operation is batch-invariant: a row's result never depends on which other rows are in the call, or on how many.
Operations write into buffers that the caller owns. These are float32 unless they feed a matrix product, and then they
are of the back end's `operand_dtype`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import torch
from torch import Tensor

from shoal_kernels.quantized import Quantized, Scheme
from shoal_kernels.sampling import Choices, SamplingTable
from shoal_kernels.texts import Sight, Texts

PAGE_TOKENS = 16
MIN_ROUTED_WEIGHT = 1e-12


class GraphCaptureError(Exception):
    """`Backend.record` failed on operations that had just run."""


class Epilogue(Enum):
    """What `linear` does with its product."""

    STORE = auto()
    ADD = auto()
    # The matrix stacks a gate on top of a projection of the same size: store silu(gate) * projection.
    SWIGLU = auto()
    # The same, with the tanh form of GELU on the gate.
    GEGLU = auto()
    # Store the product's GELU, in its exact form.
    GELU = auto()

    @property
    def gated(self) -> bool:
        return self in (Epilogue.SWIGLU, Epilogue.GEGLU)


@dataclass(frozen=True)
class Matrix:
    """A weight of [outputs, inputs] in a back end's own layout, with its bias."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    # With a scheme, `data` holds packed codes.
    scheme: Scheme | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.data, self.bias, self.scheme) if part is not None)


@dataclass(frozen=True)
class Heads:
    """One shard's attention heads. Query head `h` reads KV head `(h + offset) // group`."""

    queries: int
    kv: int
    size: int
    group: int
    # Not zero when the shard's first query head is in the middle of a group.
    offset: int


@dataclass(frozen=True)
class HeadNorms:
    """An RMS norm of each query head and each key head. The weights are [head size]."""

    query: Tensor
    key: Tensor
    epsilon: float


@dataclass(frozen=True)
class Experts:
    """One shard's experts, numbered from `first`. Each is `down(activation(gate_up(x)))`, with no bias.

    They all have one shape. Their layouts nearly always agree too, but a quantized checkpoint may give each its own.
    """

    first: int
    gate_up: Sequence[Matrix]
    down: Sequence[Matrix]
    activation: Epilogue


@dataclass(frozen=True)
class Routes:
    """The experts that each row goes to (int32), and their weights in its sum. Both are contiguous [rows, choices]."""

    experts: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Rows:
    """Row `i` stands for the token at `positions[i]` of the sequence in `slots[i]`. Both are int32."""

    slots: Tensor
    positions: Tensor


@dataclass(frozen=True)
class Batch:
    """The rows of one forward pass, and the int32 tables that they point into."""

    rows: Rows
    # Rows `spans[i]` up to `spans[i + 1]` are consecutive tokens of one sequence, at most `span_rows` of them.
    spans: Tensor
    # [slots, positions]
    tokens: Tensor
    # [slots, positions / PAGE_TOKENS]
    pages: Tensor


@dataclass(frozen=True)
class Reading:
    """Tensors on their way to the host. With no `arrival` to wait for, they are there already."""

    tensors: Sequence[Tensor]
    arrival: torch.cuda.Event | None = None

    def has_arrived(self) -> bool:
        return self.arrival is None or self.arrival.query()

    def wait(self) -> Sequence[Tensor]:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.tensors


class Backend(Protocol):
    name: str
    device: torch.device
    operand_dtype: torch.dtype
    span_rows: int
    # The default for the most rows in a step.
    step_rows: int
    # The rows with which a step keeps the arithmetic units busy. More take longer in proportion.
    busy_rows: int
    # The row counts, ascending, that steps are padded to. Once these have run, no other count needs a compiler.
    row_buckets: tuple[int, ...]
    # How many steps may be started before an earlier one is read. Zero where operations run as they are called.
    steps_ahead: int

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A buffer that lives as long as the back end. Host memory is not touched until it is used."""

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None, *, gated: bool = False) -> Matrix:
        """Copies a weight into this back end's layout. `gated` prepares it for a gated epilogue. Thread-safe."""

    def join(self, experts: Experts) -> Experts:
        """Gives packed experts whatever tables `experts` needs to find them. Thread-safe."""

    def write(self, target: Tensor, source: Tensor) -> None:
        """Copies from the host, after the operations called so far."""

    def read(self, *tensors: Tensor) -> Reading:
        """Copies to the host, after the operations called so far. Valid until `steps_ahead` more steps have run."""

    def record(self, key: Hashable, operations: Callable[[], None]) -> None:
        """Prepares for `run` with this key, which may take long, and may run the operations."""

    def run(self, key: Hashable, operations: Callable[[], None]) -> None:
        """Runs the operations that a function calls, or replays those recorded under the same key.

        So the function must do all its work through this back end, on buffers and shapes that the key determines.
        """

    def run_mixed(self, key: Hashable, operations: Callable[[], None]) -> None:
        """As `run`, for a function that uses torch too. A back end may replay it, or call it every time."""

    def call(self, function: Callable[[], object]) -> None:
        """Runs torch code, such as a collective, in its turn among the operations."""

    def embed(self, batch: Batch, table: Matrix, first_token: int, out: Tensor, scale: float = 1.0) -> None:
        """Looks up each row's token in a table that starts at `first_token`, times `scale`. Outside it are zeros.

        A quantized table has no `order`.
        """

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, out: Tensor, select: Tensor | None = None) -> None:
        """RMS norm of the rows of `x`, or of those whose indices are in `select`."""

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, out: Tensor) -> None:
        """Layer norm of the rows of `x`, in place, with a copy in `out` for the next product."""

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue = Epilogue.STORE) -> None:
        """`x @ weight.T + bias`, summed in float32. A float32 weight takes a float32 `x`, whatever the operands."""

    def rotate_and_store(
        self, qkv: Tensor, angles: Tensor, heads: Heads, batch: Batch, cache: Tensor, norms: HeadNorms | None = None
    ) -> None:
        """Rotates the queries in `qkv` in place, and writes rotated keys and values to the cache. `norms` come first.

        A row of `qkv` is the query heads, then the key heads, then the value heads. `angles` is [positions, head size]:
        cosines, then sines. `cache` is [pages, KV heads, 2, PAGE_TOKENS, head size], and the order within its last two
        dimensions is the back end's own.
        """

    def attend(
        self, qkv: Tensor, scale: float, heads: Heads, batch: Batch, cache: Tensor, out: Tensor, window: int = 0
    ) -> None:
        """Causal attention over the cache. What a page holds past the end of its sequence has no effect.

        With a `window`, a row sees that many tokens, its own included. Blocks wholly before the window are not read.
        """

    def attend_within(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, texts: Texts, sight: Sight, out: Tensor
    ) -> None:
        """Attention inside each text, with no cache. All four are float32 [rows, heads, head size], dense in a row."""

    def route(self, logits: Tensor, bias: Tensor | None, normalize: bool, out: Routes) -> None:
        """Chooses the experts of highest `softmax(logits) + bias`, best first, and the lowest number among equals.

        Their weights are their probabilities, without the bias. `normalize` divides these by their sum, or by
        MIN_ROUTED_WEIGHT if that is more. A row of NaN still gets distinct experts that exist.
        """

    def experts(
        self, x: Tensor, experts: Experts, routes: Routes, out: Tensor, epilogue: Epilogue = Epilogue.STORE
    ) -> None:
        """Stores or adds the weighted sum of each row's experts, in order of choice, leaving out other shards'.

        An expert that no row chose is not read. The room for what lies between the two products is the back end's own.
        """

    def add_parts(self, parts: Tensor, out: Tensor) -> None:
        """Adds each of [parts, rows, width] to `out`, in order."""

    def sample(self, logits: Tensor, rows: Rows, table: SamplingTable, tokens: Tensor, out: Choices) -> None:
        """Chooses the token after each row, and writes it to `tokens`. A token that the prompt gives is only scored."""
