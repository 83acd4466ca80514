"""Predicts how long a model takes over a step, from what it has measured on this machine."""

import time
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from shoal_shard.forward import Forward
from shoal_shard.layout import MAX_ALL_WANTED, Feed

# Dense where a step turns from being bound by memory to being bound by arithmetic.
MEASURED_ROWS = 1, 2, 4, 6, 8, 12, 16, 32
# A first guess: attention over this many tokens costs as much as the weights do.
TYPICAL_CONTEXT = 16_384
MEMORY = 0.98
PRIOR_WEIGHT = 0.02


class Load(NamedTuple):
    rows: int
    # The tokens whose keys are read, and the pairs of a row and a key.
    context: int
    pairs: int


def load_of(feeds: Iterable[Feed]) -> Load:
    sizes = [(len(feed.positions), feed.positions.stop) for feed in feeds]
    return Load(sum(rows for rows, _ in sizes), sum(end for _, end in sizes), sum(rows * end for rows, end in sizes))


class CostModel:
    """A curve over the number of rows, measured once, plus attention. Least squares keeps their factors current."""

    def __init__(self, forward: Forward, measured_rows: tuple[int, ...] = MEASURED_ROWS) -> None:
        """All ranks must make this at the same time."""
        max_rows = min(forward.max_rows, MAX_ALL_WANTED)
        rows = sorted({min(count, max_rows) for count in forward.backend.row_buckets or measured_rows})
        # A step of more rows is never really the faster one, so a dip shows noise in the steps before it.
        seconds = np.minimum.accumulate([min(_time(forward, count) for _ in range(2)) for count in rows][::-1])[::-1]
        self.seconds_per_row = float(seconds[-1] / rows[-1])
        if forward.backend.row_buckets:
            # One row past a bucket costs as much as all of the next.
            rows = [count for low, high in pairwise([0, *rows]) for count in (low + 1, high)]
            seconds = seconds.repeat(2)
        self._rows = np.array([*rows, 1 << 20])
        self._seconds = np.append(seconds, self.seconds_per_row * self._rows[-1])
        self._gram, self._moments, self._factors = np.zeros((3, 3)), np.zeros(3), np.ones(3)

    def seconds(self, rows: ArrayLike, context: int, pairs: ArrayLike) -> np.ndarray:
        weights, keys, products = self._terms(rows, context, pairs)
        return self._factors[0] * weights + self._factors[1] * keys + self._factors[2] * products

    def observe(self, load: Load, seconds: float) -> None:
        # The errors are relative, and a step that was interrupted counts as no more than twice as slow.
        terms = np.array(self._terms(*load)) / min(seconds, 2 * float(self.seconds(*load)))
        self._gram = MEMORY * self._gram + np.outer(terms, terms)
        self._moments = MEMORY * self._moments + terms
        fitted = np.linalg.solve(self._gram + PRIOR_WEIGHT * np.eye(3), self._moments + PRIOR_WEIGHT)
        self._factors = np.maximum(fitted, 0.01)

    def _terms(self, rows: ArrayLike, context: int, pairs: ArrayLike) -> tuple[np.ndarray, float, np.ndarray]:
        return (
            np.interp(rows, self._rows, self._seconds),  # type: ignore[arg-type]
            self._seconds[0] * context / TYPICAL_CONTEXT,
            np.multiply(pairs, self.seconds_per_row / TYPICAL_CONTEXT),
        )


def _time(forward: Forward, rows: int) -> float:
    started_s = time.perf_counter()
    forward.run_padding(rows)
    return time.perf_counter() - started_s
