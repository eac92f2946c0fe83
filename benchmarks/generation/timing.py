"""Clocks for whole calls and for single rounds."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

import jaxspec as js

T = TypeVar("T")

_FEW_ROUNDS, _MANY_ROUNDS = 8, 72


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """The result, once it is ready, and the seconds that it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def median_seconds(call: Callable[[], Any], repeats: int = 3) -> float:
    return statistics.median(timed(call)[1] for _ in range(repeats))


def seconds_a_round(state: js.DecodingState, model: Any, drafter: Any) -> float:
    """From a long run less a short one, which cancels dispatch and the copy of the state."""

    def run(rounds: int) -> js.Stats:
        return js.decode(state, model, drafter=drafter, max_rounds=rounds).output.stats

    assert run(_MANY_ROUNDS).rounds.min() == _MANY_ROUNDS, "a row ended while it was being timed"
    few, many = (median_seconds(lambda n=n: run(n)) for n in (_FEW_ROUNDS, _MANY_ROUNDS))
    return (many - few) / (_MANY_ROUNDS - _FEW_ROUNDS)


def side_by_side(calls: Iterable[Callable[[], T]]) -> list[T]:
    """Makes first calls in threads, since XLA compiles outside the interpreter's lock."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda call: jax.block_until_ready(call()), calls))


def print_table(title: str, header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    """Prints each row as it comes."""
    print(f"\n{title} ({jax.devices()[0].device_kind}, JAX {jax.__version__})\n")
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, cells)), "|", flush=True)
