"""Times a round at each length of an `Adaptive` drafter, once for each shape."""

import time
from collections.abc import Callable, Hashable
from dataclasses import replace

import jax
import numpy as np

from jaxspec.core.checks import is_traced
from jaxspec.decoding.state import Decoder, DecodingState
from jaxspec.drafters.adaptive import Adaptive

_ENOUGH_SECONDS, _MOST_ROUNDS = 0.03, 64
# Timings this short are noisy, so the lengths take turns, for as long as that is quick.
_LEAST_TURNS, _MOST_TURNS, _SECONDS_OF_TURNS = 2, 7, 2.0
_measured: dict[Hashable, np.ndarray] = {}

Drill = Callable[[Decoder, DecodingState, int, int], DecodingState]
"""Runs so many idle rounds, at the length of that index. They cost as much, and change nothing."""


def with_costs(
    decoder: Decoder, state: DecodingState, drill: Drill
) -> tuple[Decoder, DecodingState]:
    """The same two, with costs if the drafter needs some. `drill` may consume the state."""
    adaptive = decoder.drafter
    if not isinstance(adaptive, Adaptive) or adaptive.costs is not None:
        return decoder, state
    leaves, structure = jax.tree.flatten((decoder, state))
    if is_traced(leaves) or jax.process_count() > 1:
        raise ValueError(
            "Adaptive needs costs= under jit or vmap, and with several processes; got None. "
            "Get them from measure_costs, in one process and outside jit"
        )
    shapes = structure, *map(jax.typeof, leaves)
    if shapes not in _measured:
        # Costs are data, so the program that is timed is the one that then runs.
        any_costs = replace(adaptive, costs=np.ones(len(adaptive.lengths), np.float32))
        _measured[shapes], state = _measure(replace(decoder, drafter=any_costs), state, drill)
    return replace(decoder, drafter=replace(adaptive, costs=_measured[shapes])), state


def _measure(
    decoder: Decoder, state: DecodingState, drill: Drill
) -> tuple[np.ndarray, DecodingState]:
    """As multiples of the first length's."""
    assert isinstance(decoder.drafter, Adaptive)

    def seconds(rounds: int, index: int = 0) -> float:
        nonlocal state
        start = time.perf_counter()
        state = jax.block_until_ready(drill(decoder, state, rounds, index))
        return time.perf_counter() - start

    seconds(1)  # Compiles.
    # A call's first rounds are slow, so a short drill would make all lengths look alike. The count
    # is a power of two, since a loop may run its rounds four at a time.
    rounds, idle = 1, min(seconds(0), seconds(0))
    while rounds < _MOST_ROUNDS and seconds(rounds) - idle < _ENOUGH_SECONDS:
        rounds *= 2
    runs = [(0, 0), *((rounds, index) for index in range(len(decoder.drafter.lengths)))]
    turns: list[list[float]] = []
    while len(turns) < (_MOST_TURNS if np.sum(turns) < _SECONDS_OF_TURNS else _LEAST_TURNS):
        turns.append([seconds(*run) for run in runs])
    dispatch, *times = np.median(turns, axis=0)
    costs = np.maximum(np.subtract(times, dispatch), np.multiply(times, 0.01))
    return (costs / costs[0]).astype(np.float32), state
