"""Times a round at each draft length, once for each shape, before a loop starts."""

import time
from collections.abc import Callable, Hashable
from dataclasses import replace

import jax
import numpy as np

from jaxspec.core.checks import is_traced
from jaxspec.decoding.state import Decoder, DecodingState

_ENOUGH_SECONDS, _MOST_ROUNDS = 0.03, 64
# Timings this short are noisy, so all lengths are timed repeatedly, while that is quick.
_LEAST_REPEATS, _MOST_REPEATS, _SECONDS_FOR_REPEATS = 2, 7, 2.0
_measured: dict[Hashable, np.ndarray] = {}

Loop = Callable[[Decoder, DecodingState, np.ndarray, int, int, int], DecodingState]
"""`run_in_place` or `run_on_copy`."""


def with_costs(decoder: Decoder, state: DecodingState, loop: Loop) -> tuple[Decoder, DecodingState]:
    """The decoder, with costs if its controller needs some, and the state to go on from.

    What is timed is `loop` itself, which the caller is about to run, so nothing else compiles.
    """
    if not decoder.controller.needs_costs:
        return decoder, state
    leaves, structure = jax.tree.flatten((decoder, state))
    if is_traced(leaves) or jax.process_count() > 1:
        raise ValueError(
            "Adaptive needs costs= under jit or vmap, and with several processes; got None. "
            "Get them from measure_costs, in one process and outside jit"
        )
    shapes = structure, *map(jax.typeof, leaves)
    if shapes not in _measured:
        _measured[shapes], state = _measure(decoder, state, loop)
    return replace(decoder, drafter=decoder.controller.with_costs(_measured[shapes])), state


def untimed(decoder: Decoder) -> Decoder:
    """A decoder with the same programs, which `with_costs` leaves alone."""
    controller = decoder.controller
    if not controller.needs_costs:
        return decoder
    costs = np.ones(len(controller.lengths), np.float32)
    return replace(decoder, drafter=controller.with_costs(costs))


def _measure(
    decoder: Decoder, state: DecodingState, loop: Loop
) -> tuple[np.ndarray, DecodingState]:
    """A round's time at each length, as a multiple of the first length's.

    The timed rounds have no active rows, so they change nothing. In them the controller chooses
    the cheapest length, so made-up costs select the length to time.
    """
    controller, no_row = decoder.controller, np.zeros(len(state.keys), bool)
    made_up = 2 - np.eye(len(controller.lengths), dtype=np.float32)
    decoders = [replace(decoder, drafter=controller.with_costs(costs)) for costs in made_up]

    def seconds(rounds: int, index: int = 0) -> float:
        nonlocal state
        start = time.perf_counter()
        state = jax.block_until_ready(loop(decoders[index], state, no_row, rounds, 0, rounds))
        return time.perf_counter() - start

    seconds(1)  # Compiles.
    # A call's first rounds are slow, so in a short call all lengths would look alike. The count
    # is a power of two, since a loop may run its rounds four at a time.
    rounds, overhead = 1, min(seconds(0), seconds(0))
    while rounds < _MOST_ROUNDS and seconds(rounds) - overhead < _ENOUGH_SECONDS:
        rounds *= 2
    runs = [(0, 0), *((rounds, index) for index in range(len(decoders)))]
    timed: list[list[float]] = []
    while len(timed) < (_MOST_REPEATS if np.sum(timed) < _SECONDS_FOR_REPEATS else _LEAST_REPEATS):
        timed.append([seconds(*run) for run in runs])
    overhead, *times = np.median(timed, axis=0)
    costs = np.maximum(np.subtract(times, overhead), np.multiply(times, 0.01))
    return (costs / costs[0]).astype(np.float32), state
