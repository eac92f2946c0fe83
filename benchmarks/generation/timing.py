"""Times single rounds, compiles side by side, and prints the results."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

import jaxspec as js
from benchmarks.clock import median_seconds

T = TypeVar("T")

_FEW_ROUNDS, _MANY_ROUNDS = 8, 72


def seconds_a_round(
    state: js.DecodingState,
    model: js.Model,
    drafter: js.Drafter | None,
    processors: Sequence[js.Processor] = (),
) -> float:
    """From a long run less a short one, which cancels dispatch and the copy of the state."""

    def run(rounds: int) -> js.Stats:
        return js.decode(
            state, model, drafter=drafter, processors=processors, max_rounds=rounds
        ).output.stats

    assert run(_MANY_ROUNDS).rounds.min() == _MANY_ROUNDS, "a row ended while it was being timed"
    few, many = (median_seconds(lambda n=n: run(n)) for n in (_FEW_ROUNDS, _MANY_ROUNDS))
    return (many - few) / (_MANY_ROUNDS - _FEW_ROUNDS)


def side_by_side(calls: Iterable[Callable[[], T]]) -> list[T]:
    """Makes first calls in threads, since XLA compiles outside the interpreter's lock."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda call: jax.block_until_ready(call()), calls))


def print_table(title: str, header: list[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints each row as it comes."""
    print(f"\n{title} ({jax.devices()[0].device_kind}, JAX {jax.__version__})\n")
    for cells in itertools.chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, cells)), "|", flush=True)
