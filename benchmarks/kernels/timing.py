"""Kernel time from CUPTI, and wall time, in microseconds."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import jax

_REPEATS = 3
_WALL_SECONDS = 0.01
_LONG_MICROSECONDS = 100_000  # Such a run is timed once.


def kernel_times(run: Callable[[], object]) -> dict[str, float]:
    """By kernel, in the median of a few runs of `run`, which must wait for its work."""
    from jax._src.lib import mosaic_gpu  # The public profiler times only JAX functions.

    cupti: Any = mosaic_gpu._mosaic_gpu_ext  # pyright: ignore

    def once() -> Counter[str]:
        cupti._cupti_init()
        try:
            run()
        finally:
            timings = cupti._cupti_get_timings(False)
        totals: Any = Counter()
        for name, milliseconds in timings:
            totals[name[:60]] += 1000 * milliseconds
        return totals

    run()
    runs = [once()]
    if runs[0].total() < _LONG_MICROSECONDS:
        runs += [once() for _ in range(_REPEATS - 1)]
    return dict(sorted(runs, key=Counter.total)[len(runs) // 2])


def wall_time(call: Callable[[], object]) -> float:
    """Of one asynchronous `call` among many in a row."""

    def mean_of(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / count

    mean_of(1)
    count = max(1, round(_WALL_SECONDS / mean_of(1)))
    return 1e6 * statistics.median(mean_of(count) for _ in range(_REPEATS))
