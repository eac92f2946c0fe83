"""Rounds in a loop that stays on the device, and how programs that large are compiled."""

import contextvars
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, ParamSpec, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.stages import Lowered, Wrapped
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.jax_utils.pytree import call_on_nodes, count_bytes
from jaxspec.core.types import PerRowBool, PyTree
from jaxspec.decoding.draft_length import Length
from jaxspec.decoding.reading import progress_of
from jaxspec.decoding.round import run_round
from jaxspec.decoding.state import Decoder, DecodingState, jit_with_state
from jaxspec.models.caches.delta_state import with_backlog, without_backlog

P = ParamSpec("P")
T = TypeVar("T")

# On a GPU, each test of a loop's condition waits about 20 µs for the host. That is much of a
# small model's round, whereas a large model loses more by running idle rounds at the end.
_SMALL_MODEL_BYTES = 2**28
_ROUNDS_PER_TEST = 4

LOGGED_ROUNDS = 8
"""The most rounds that `run_and_log` tells of."""

_GRAPH_OPTION = "xla_gpu_enable_command_buffer"
LOOPS_IN_GRAPHS = {_GRAPH_OPTION: "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}

_only_lowering = contextvars.ContextVar("only_lowering", default=False)


class _Limits(NamedTuple):
    """When the loop ends. The fields are the arguments of `run_in_place`."""

    active: PerRowBool
    max_rounds: ArrayLike
    stride: ArrayLike
    min_rounds: ArrayLike


class _Carry(NamedTuple):
    state: DecodingState
    rounds: Array
    choice: Array | None  # The index of the next round's draft length; None if it is constant.
    log: Array | None  # That of `run_and_log`.


def run_in_place(
    decoder: Decoder,
    state: DecodingState,
    active: PerRowBool,
    max_rounds: ArrayLike,
    stride: ArrayLike = 0,
    min_rounds: ArrayLike = 0,
) -> DecodingState:
    """`decode`, with its arguments already checked. It consumes the state.

    On a GPU it returns at once.

    Args:
        active: The rows to advance. The loop ends when they have all finished.
        max_rounds: It ends after this many rounds at the latest.
        stride: If not 0, it ends once any active row has finished, even before the call, and it
            has run for as long as so many plain rounds take.
        min_rounds: It runs this many in any case, for timing. They change only active rows.
    """
    return _in_graph(decoder, state, _Limits(active, max_rounds, stride, min_rounds))


def run_on_copy(
    decoder: Decoder,
    state: DecodingState,
    active: PerRowBool,
    max_rounds: ArrayLike,
    stride: ArrayLike = 0,
    min_rounds: ArrayLike = 0,
) -> DecodingState:
    """`run_in_place`, but it leaves `state` intact, and no finished row counts as active."""
    return _on_copy(decoder, state, _Limits(active, max_rounds, stride, min_rounds))


def run_and_log(
    decoder: Decoder,
    state: DecodingState,
    active: PerRowBool,
    max_rounds: ArrayLike,
    stride: ArrayLike = 0,
    min_rounds: ArrayLike = 0,
) -> tuple[DecodingState, Int[Array, "B R W"]]:
    """`run_in_place`, and the `progress_of` each row after each round. It returns at once."""
    return _logging_in_graph(decoder, state, _Limits(active, max_rounds, stride, min_rounds))


def _run(decoder: Decoder, state: DecodingState, limits: _Limits) -> DecodingState:
    return _loop(decoder, state, limits, None).state


def _logging(
    decoder: Decoder, state: DecodingState, limits: _Limits
) -> tuple[DecodingState, PyTree]:
    blank = jnp.repeat(progress_of(state.output)[:, None], LOGGED_ROUNDS, axis=1)
    end = _loop(decoder, state, limits, blank)
    return end.state, end.log


def _loop(decoder: Decoder, state: DecodingState, limits: _Limits, log: Array | None) -> _Carry:
    if decoder.drafter is None:
        return _run_rounds(decoder, state, limits, log)
    cache = with_backlog(decoder.model, state.cache, decoder.max_depth + 1)
    end = _run_rounds(decoder, replace(state, cache=cache), limits, log)
    cache = without_backlog(decoder.model, end.state.cache)
    return end._replace(state=replace(end.state, cache=cache))


def _run_rounds(
    decoder: Decoder, state: DecodingState, limits: _Limits, log: Array | None
) -> _Carry:
    # XLA hoists nothing out of the loop, so parts of the models do here what all rounds share.
    decoder = call_on_nodes(decoder, "for_many_rounds")
    active = per_row("active", limits.active, state.output.lengths.shape)
    watched = active & state.output.running
    controller, is_refilled = decoder.controller, jnp.greater(limits.stride, 0)

    def goes_on(now: _Carry) -> Bool[Array, ""]:
        running = now.state.output.running
        is_due = is_refilled & (now.rounds * controller.cost(now.choice) >= limits.stride)
        interrupted = jnp.any(active & ~running) & is_due
        has_work = (jnp.any(watched & running) & ~interrupted) | (now.rounds < limits.min_rounds)
        return has_work & (now.rounds < limits.max_rounds)

    def choose(state: DecodingState) -> Array | None:
        return controller.choose(state.drafter_state, state.output, watched, is_refilled)

    def repeat(length: Length, index: int | None, start: _Carry) -> _Carry:
        """Runs rounds of one length, for as long as its `index` is the choice."""
        fixed = decoder.at_length(length)

        def one_round(now: _Carry) -> _Carry:
            counts = goes_on(now)
            is_timed = None if index is None else now.rounds < limits.min_rounds
            state = run_round(fixed, now.state, watched & counts, is_timed).state
            log = now.log
            if log is not None:
                log = log.at[:, now.rounds].set(progress_of(state.output), mode="drop")
            return now._replace(state=state, rounds=now.rounds + counts, log=log)

        def between_tests(now: _Carry) -> _Carry:
            if _tests_are_costly(decoder):
                return jax.lax.fori_loop(0, _ROUNDS_PER_TEST, lambda _, now: one_round(now), now)
            return one_round(now)

        def between_choices(now: _Carry) -> _Carry:
            if length.rounds_per_choice > 1:
                end = now.rounds + length.rounds_per_choice
                now = jax.lax.while_loop(
                    lambda now: goes_on(now) & (now.rounds < end), between_tests, now
                )
            else:
                now = between_tests(now)
            return now._replace(choice=choose(now.state))

        return jax.lax.while_loop(
            lambda now: goes_on(now) & (now.choice == index), between_choices, start
        )

    # One loop after another, since XLA may copy a cache that passes through a switch.
    def each_length_in_turn(now: _Carry) -> _Carry:
        assert now.choice is not None
        now = now._replace(state=decoder.prepared(now.state, watched, now.choice))
        # Length 0 comes last, because after it the drafter must be prepared again.
        for index, length in reversed([*enumerate(controller.lengths)]):
            now = repeat(length, index, now)
        return now

    start = _Carry(state, vary(jnp.int32(0), varying_axes(watched)), choose(state), log)
    if start.choice is None:
        return repeat(controller.lengths[0], None, start)
    return jax.lax.while_loop(goes_on, each_length_in_turn, start)


def _tests_are_costly(decoder: Decoder) -> bool:
    # A model with no leaves hides its weights, and may be of any size.
    size = count_bytes(decoder.model)
    return jax.default_backend() == "gpu" and 0 < size <= _SMALL_MODEL_BYTES


class _NotRun(Exception):
    """Ends a call at the program that it was about to run."""

    def __init__(self, program: Lowered) -> None:
        self.program = program


def compilable_ahead(jitted: Callable[P, T]) -> Callable[P, T]:
    """Marks a jitted function as large enough for `compile_in_parallel`."""

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if _only_lowering.get():
            raise _NotRun(cast(Wrapped, jitted).lower(*args, **kwargs))
        return jitted(*args, **kwargs)

    return call


def compile_in_parallel(calls: Iterable[Callable[[], object]]) -> None:
    """Runs each of `calls` up to its first `compilable_ahead` function, and compiles that one.

    Only XLA's work goes to other threads, since JAX's settings for tracing belong to this one.
    """
    lowering = contextvars.copy_context()
    lowering.run(_only_lowering.set, True)
    with ThreadPoolExecutor() as threads:
        compiling = []
        for call in calls:
            try:
                lowering.run(call)
            except _NotRun as stopped:
                compiling.append(threads.submit(stopped.program.compile))
        for each in compiling:
            each.result()


def with_loops_in_graphs(jit: Callable[..., Callable[P, T]]) -> Callable[P, T]:
    """The function that `jit()` gives, but on a GPU with its loops in a CUDA graph.

    By default the host tests each loop's condition, so a call returns only when it is done. With
    a graph it returns at once. A user's own value for the option in `XLA_FLAGS` is left alone.
    """
    plain, in_graph = map(compilable_ahead, (jit(), jit(compiler_options=LOOPS_IN_GRAPHS)))

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        is_unset = _GRAPH_OPTION not in os.environ.get("XLA_FLAGS", "")
        return (in_graph if is_unset and jax.default_backend() == "gpu" else plain)(*args, **kwargs)

    return run


@jit_with_state
def _on_copy(decoder: Decoder, state: DecodingState, limits: _Limits) -> DecodingState:
    active = per_row("active", limits.active, state.output.lengths.shape) & state.output.running
    return _run(decoder, state, limits._replace(active=active))


_in_graph = with_loops_in_graphs(functools.partial(jit_with_state, _run, donate_argnames="state"))
_logging_in_graph = with_loops_in_graphs(
    functools.partial(jit_with_state, _logging, donate_argnames="state")
)
