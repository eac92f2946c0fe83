"""Wall time of a call."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

import jax

T = TypeVar("T")


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """The result, once it is ready, and the seconds that it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def median_seconds(call: Callable[[], object], repeats: int = 3) -> float:
    return statistics.median(timed(call)[1] for _ in range(repeats))
