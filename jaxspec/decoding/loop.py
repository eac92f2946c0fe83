"""Rounds in a loop that stays on the device."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool

from jaxspec.core.checks import is_traced, per_row, require, setting
from jaxspec.core.drafter import Drafter
from jaxspec.core.limits import MAX_TOKENS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import Processor
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, IntLike, KeyLike, PerRowBool, PerRowInt, Prompts, PyTree
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.adaptive import at_each_length, caught_up, choose_length
from jaxspec.decoding.ahead import running_ahead
from jaxspec.decoding.costs import with_costs
from jaxspec.decoding.options import Options, check_options
from jaxspec.decoding.output import Generation
from jaxspec.decoding.round import run_round
from jaxspec.decoding.start import init
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder, check_state, jit_with_state
from jaxspec.drafters.adaptive import Adaptive
from jaxspec.models.network.paged_cache import PagedCache

# On a GPU, each test of a loop's condition waits about 20 µs for the host. That is much of a
# small model's round, whereas a large model loses more by running idle rounds at the end.
_SMALL_MODEL_BYTES = 2**28
_ROUNDS_PER_TEST = 4
# A plain round tells `Adaptive` little, and choosing anew after each would slow a small model.
_ROUNDS_OF_A_REST = 8


def generate(
    key: KeyLike,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: PerRowInt,
    drafter: Drafter | None = None,
    processors: Sequence[Processor] = (),
    stop: Stop | None = None,
    verifier: Verifier | str = "auto",
    backend: Backend = "auto",
    **options: Unpack[Options],
) -> Generation:
    """Continues each prompt until an EOS, a stop word or its limit: `init`, then `decode`.

    With any drafter, greedy output equals plain greedy output, and sampled output has the target's
    distribution. New weights, parameters or ids of the same shapes do not recompile.

    Args:
        key: One key, from which each prompt's is derived by its index, or one for each prompt.
        model: The target.
        prompts: Lists of ids; an array `[B, T]`; or a tuple of such an array, padded at the end,
            and lengths `[B]`. The last two may be traced.
        params: A `SamplingParams`; by default, temperature 1 and no filter.
        max_new_tokens: A scalar or `[B]`.
        drafter: A `Drafter`, or None for plain decoding.
        processors: A list of `Processor`s, run in order before the temperature.
        stop: A `Stop`; by default, the model's EOS ids.
        verifier: A name or a `Verifier`. `"auto"` takes rejection sampling for sampled drafts and
            `"match"` for others. Under `"match"`, a key gives the text of plain sampling.
        backend: `"auto"`, `"xla"` or `"pallas"`.
        **options: `num_samples`, `logprobs` and the other arguments of `init`.
    """
    check_options("generate", options)
    decoder = as_decoder(model, drafter, processors, verifier, backend).held()
    state = init(
        key,
        decoder.model,
        prompts,
        params,
        max_new_tokens=max_new_tokens,
        drafter=drafter,
        processors=decoder.processors,
        stop=stop,
        backend=backend,
        **options,
    )
    every_row = np.ones(len(state.keys), bool)
    # A tracer has no buffer to donate, and under `vmap` JAX warns of that.
    run = _run_on_copy if is_traced((decoder, state)) else run_in_place
    return run(decoder, state, every_row, MAX_TOKENS, 0).output


def decode(
    state: DecodingState,
    model: Model,
    *,
    drafter: Drafter | None = None,
    processors: Sequence[Processor] = (),
    verifier: Verifier | str = "auto",
    active: PerRowBool = True,
    backend: Backend = "auto",
    max_rounds: IntLike | Array | None = None,
    until_any: bool | Array = False,
) -> DecodingState:
    """Runs `step`, whose arguments it shares, until all active rows have finished.

    Args:
        max_rounds: If given, returns after this many rounds at the latest.
        until_any: Whether to return as soon as one running row finishes.
    """
    decoder = as_decoder(model, drafter, processors, verifier, backend)
    check_state(state, decoder)
    limit = setting("max_rounds", MAX_TOKENS if max_rounds is None else max_rounds, int)
    require("max_rounds", limit, lambda n: n >= 0, "at least 0")
    active, until_any = setting("active", active, bool), setting("until_any", until_any, bool)
    return _run_on_copy(decoder, state, active, limit, until_any * 1)


def measure_costs(
    state: DecodingState,
    model: Model,
    *,
    drafter: Adaptive,
    processors: Sequence[Processor] = (),
    verifier: Verifier | str = "auto",
    backend: Backend = "auto",
) -> dict[int, float]:
    """The `costs` that an `Adaptive` drafter needs under `jit`, for the shapes of `state`.

    They are a round's time at each length, as multiples of the first. It takes `step`'s arguments.
    """
    if not isinstance(drafter, Adaptive):
        raise TypeError(f"drafter must be an Adaptive; got {type(drafter).__name__}")
    decoder = as_decoder(model, replace(drafter, costs=None), processors, verifier, backend)
    check_state(state, decoder)
    priced: PyTree = with_costs(decoder, state, drill_on_copy)[0].drafter
    return dict(zip(priced.lengths, priced.costs.tolist(), strict=True))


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

        def body(now: _Progress) -> _Progress:
            if _tests_are_costly(decoder):
                now = jax.lax.fori_loop(0, _ROUNDS_PER_TEST, lambda _, now: one_round(now), now)
            else:
                now = one_round(now)
            return now

        def stint(now: _Progress) -> _Progress:
            if is_adaptive and not fixed.max_depth:
                end = now.rounds + _ROUNDS_OF_A_REST
                now = jax.lax.while_loop(lambda now: goes_on(now) & (now.rounds < end), body, now)
            else:
                now = body(now)
            return now._replace(choice=choose(now.state))

        return jax.lax.while_loop(lambda now: goes_on(now) & (now.choice == index), stint, start)

    # Loops in a row, since XLA may copy a cache that passes through the branches of a switch.
    def each_length_in_turn(now: _Progress) -> _Progress:
        assert now.choice is not None
        now = now._replace(state=caught_up(decoder, now.state, watched, now.choice))
        # Length 0 comes last, as the drafter must catch up after it.
        for index, fixed in reversed([*enumerate(at_each_length(decoder))]):
            now = repeat(fixed, index, now)
        return now

    start = _Progress(state, jnp.int32(0), choose(state))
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
    return run(decoder.held(), state, limits)


def run_in_place(
    decoder: Decoder,
    state: DecodingState,
    active: PerRowBool,
    max_rounds: ArrayLike,
    stride: ArrayLike,
) -> DecodingState:
    """`decode`, with its arguments already checked. It consumes the state."""
    decoder, state = with_costs(decoder.held(), state, drill_in_place)
    return _in_place(decoder, state, _Limits(active, max_rounds, stride))


def _run_on_copy(
    decoder: Decoder,
    state: DecodingState,
    active: PerRowBool,
    max_rounds: ArrayLike,
    stride: ArrayLike,
) -> DecodingState:
    decoder = with_costs(decoder, state, drill_on_copy)[0]
    return _on_copy(decoder, state, _Limits(active, max_rounds, stride))


def drill_in_place(
    decoder: Decoder, state: DecodingState, rounds: int, index: int
) -> DecodingState:
    no_row = np.zeros(len(state.keys), bool)
    return _in_place(decoder, state, _Limits(no_row, rounds, 0, index))


def drill_on_copy(decoder: Decoder, state: DecodingState, rounds: int, index: int) -> DecodingState:
    return _on_copy(decoder, state, _Limits(False, rounds, 0, index))
