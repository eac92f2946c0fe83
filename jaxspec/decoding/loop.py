"""Rounds in a loop that stays on the device."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.types import PerRowBool
from jaxspec.decoding.adaptive import at_each_length, caught_up, choose_length
from jaxspec.decoding.ahead import running_ahead
from jaxspec.decoding.costs import with_costs
from jaxspec.decoding.round import run_round
from jaxspec.decoding.state import Decoder, DecodingState, jit_with_state
from jaxspec.drafters.adaptive import Adaptive
from jaxspec.models.caches.paged_cache import PagedCache

# On a GPU, each test of a loop's condition waits about 20 µs for the host. That is much of a
# small model's round, whereas a large model loses more by running idle rounds at the end.
_SMALL_MODEL_BYTES = 2**28
_ROUNDS_PER_TEST = 4
# A plain round tells `Adaptive` little, and choosing anew after each would slow a small model.
_ROUNDS_OF_A_REST = 8


class _Limits(NamedTuple):
    """Those of `decode`.

    Attributes:
        stride: If not 0, the loop ends at the next multiple of so many rounds after a row has.
            So 1 is `until_any`.
        drill: Rounds of the length of that index run in any case.
    """

    active: PerRowBool
    max_rounds: ArrayLike
    stride: ArrayLike
    drill: ArrayLike = -1


class _Progress(NamedTuple):
    state: DecodingState
    rounds: Array
    choice: Array | None  # Among the lengths of an `Adaptive`, for the next round.


def _run(decoder: Decoder, state: DecodingState, limits: _Limits) -> DecodingState:
    watched = state.output.running & per_row("active", limits.active, state.output.lengths.shape)
    is_adaptive, is_drill = isinstance(decoder.drafter, Adaptive), jnp.greater(limits.drill, -1)
    is_refilled = jnp.greater(limits.stride, 0)

    def goes_on(now: _Progress) -> Bool[Array, ""]:
        running = now.state.output.running
        is_due = is_refilled & (now.rounds % jnp.maximum(limits.stride, 1) == 0)
        interrupted = jnp.any(watched & ~running) & is_due
        has_work = (jnp.any(watched & running) & ~interrupted) | (is_adaptive and is_drill)
        return has_work & (now.rounds < limits.max_rounds)

    def choose(state: DecodingState) -> Array | None:
        if not is_adaptive:
            return None
        best = choose_length(decoder, state, watched, refilled=is_refilled)
        return jnp.where(is_drill, jnp.int32(limits.drill), best)

    def repeat(fixed: Decoder, index: int | None, start: _Progress) -> _Progress:
        """Runs rounds of one length, for as long as that is the choice."""

        def one_round(now: _Progress) -> _Progress:
            counts = goes_on(now)
            state = run_round(fixed, now.state, watched & counts).state
            return now._replace(state=state, rounds=now.rounds + counts)

        def between_tests(now: _Progress) -> _Progress:
            if _tests_are_costly(decoder):
                return jax.lax.fori_loop(0, _ROUNDS_PER_TEST, lambda _, now: one_round(now), now)
            return one_round(now)

        def between_choices(now: _Progress) -> _Progress:
            if is_adaptive and not fixed.max_depth:
                end = now.rounds + _ROUNDS_OF_A_REST
                now = jax.lax.while_loop(
                    lambda now: goes_on(now) & (now.rounds < end), between_tests, now
                )
            else:
                now = between_tests(now)
            return now._replace(choice=choose(now.state))

        return jax.lax.while_loop(
            lambda now: goes_on(now) & (now.choice == index), between_choices, start
        )

    # Loops in a row, since XLA may copy a cache that passes through the branches of a switch.
    def each_length_in_turn(now: _Progress) -> _Progress:
        assert now.choice is not None
        now = now._replace(state=caught_up(decoder, now.state, watched, now.choice))
        # Length 0 comes last, as the drafter must catch up after it.
        for index, fixed in reversed([*enumerate(at_each_length(decoder))]):
            now = repeat(fixed, index, now)
        return now

    start = _Progress(state, vary(jnp.int32(0), varying_axes(watched)), choose(state))
    if is_adaptive:
        return jax.lax.while_loop(goes_on, each_length_in_turn, start).state
    return repeat(decoder, None, start).state


def _tests_are_costly(decoder: Decoder) -> bool:
    # A model with no leaves has its weights out of sight, and may be of any size.
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(decoder.model))
    return jax.default_backend() == "gpu" and 0 < size <= _SMALL_MODEL_BYTES


_on_copy = jit_with_state(_run)
_consuming = functools.partial(jit_with_state, _run, donate_argnames="state")
_on_rows, _on_pages = _consuming(), running_ahead(_consuming)


def _in_place(decoder: Decoder, state: DecodingState, limits: _Limits) -> DecodingState:
    run = _on_pages if isinstance(state.cache, PagedCache) else _on_rows
    return run(decoder, state, limits)


def run_in_place(
    decoder: Decoder,
    state: DecodingState,
    active: PerRowBool,
    max_rounds: ArrayLike,
    stride: ArrayLike,
) -> DecodingState:
    """`decode`, with its arguments already checked. It consumes the state."""
    decoder, state = priced_in_place(decoder, state)
    return _in_place(decoder, state, _Limits(active, max_rounds, stride))


def run_on_copy(
    decoder: Decoder,
    state: DecodingState,
    active: PerRowBool,
    max_rounds: ArrayLike,
    stride: ArrayLike,
) -> DecodingState:
    return _on_copy(priced_on_copy(decoder, state), state, _Limits(active, max_rounds, stride))


def priced_in_place(decoder: Decoder, state: DecodingState) -> tuple[Decoder, DecodingState]:
    """With the costs of an `Adaptive`, from the program that will run. It consumes the state."""
    return with_costs(decoder.held(), state, _drill_in_place)


def priced_on_copy(decoder: Decoder, state: DecodingState) -> Decoder:
    return with_costs(decoder, state, _drill_on_copy)[0]


def _drill_in_place(
    decoder: Decoder, state: DecodingState, rounds: int, index: int
) -> DecodingState:
    no_row = np.zeros(len(state.keys), bool)
    return _in_place(decoder, state, _Limits(no_row, rounds, 0, index))


def _drill_on_copy(
    decoder: Decoder, state: DecodingState, rounds: int, index: int
) -> DecodingState:
    return _on_copy(decoder, state, _Limits(False, rounds, 0, index))
