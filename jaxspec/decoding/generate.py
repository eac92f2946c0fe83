"""`generate`, `decode` and `step`: the checked ways to run all rounds, some, or one."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.checks import is_traced, per_row, require, setting
from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.limits import MAX_TOKENS
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorLike
from jaxspec.core.stop import Stop
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import Backend, IntLike, KeyLike, PerRowBool, PerRowInt, Prompts, PyTree
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.costs import with_costs
from jaxspec.decoding.loop import run_in_place, run_on_copy
from jaxspec.decoding.options import Options, parse_options
from jaxspec.decoding.output import Generation
from jaxspec.decoding.round import Round, run_round
from jaxspec.decoding.start import first_state
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder, check_state, jit_with_state
from jaxspec.drafters.adaptive import Adaptive


def generate(
    key: KeyLike,
    model: Model,
    prompts: Prompts,
    params: SamplingParams | None = None,
    *,
    max_new_tokens: PerRowInt,
    drafter: Drafter | None = None,
    processors: Sequence[ProcessorLike] = (),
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
    decoder = as_decoder(model, drafter, processors, verifier, backend).held()
    settings = parse_options("generate", options, decoder)
    state = first_state(key, decoder, prompts, params, max_new_tokens, stop, settings)
    # A tracer has no buffer to donate, and under `vmap` JAX warns of that.
    run = run_on_copy if is_traced((decoder, state)) else run_in_place
    decoder, state = with_costs(decoder, state, run)
    return run(decoder, state, np.ones(len(state.keys), bool), MAX_TOKENS).output


def decode(
    state: DecodingState,
    model: Model,
    *,
    drafter: Drafter | None = None,
    processors: Sequence[ProcessorLike] = (),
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
    decoder, _ = with_costs(decoder, state, run_on_copy)
    return run_on_copy(decoder, state, active, limit, until_any * 1)


def measure_costs(
    state: DecodingState,
    model: Model,
    *,
    drafter: Adaptive,
    processors: Sequence[ProcessorLike] = (),
    verifier: Verifier | str = "auto",
    backend: Backend = "auto",
) -> dict[int, float]:
    """The `costs` that an `Adaptive` drafter needs in `step` and under `jit`.

    They are a round's time at each length for the shapes of `state`, as multiples of the first.
    The arguments are those of `step`.
    """
    if not isinstance(drafter, Adaptive):
        raise TypeError(f"drafter must be an Adaptive; got {type(drafter).__name__}")
    decoder = as_decoder(model, replace(drafter, costs=None), processors, verifier, backend)
    check_state(state, decoder)
    measured: PyTree = with_costs(decoder, state, run_on_copy)[0].drafter
    return dict(zip(measured.lengths, measured.costs.tolist(), strict=True))


def step(
    state: DecodingState,
    model: Model,
    *,
    drafter: Drafter | None = None,
    processors: Sequence[ProcessorLike] = (),
    verifier: str | Verifier = "auto",
    active: PerRowBool = True,
    backend: Backend = "auto",
) -> Round:
    """Runs one round. Under your own `jit`, donate `state` to update the cache in place.

    With an `Adaptive` drafter, the tree and the verdict are padded to its greatest length, and the
    tree has no `logits` or `params`. A step times nothing, so give that drafter the `costs` from
    `measure_costs`. Without them, it takes each draft to cost a tenth of a plain round.

    Args:
        state: From `init`, or from an earlier step.
        model: The target.
        drafter: The one that `init` was given.
        processors: Those that `init` was given, which alone reads their settings.
        verifier: A name or a `Verifier`.
        active: `[B]`: which rows to advance. The others, and finished rows, stay as they are.
        backend: `"auto"`, `"xla"` or `"pallas"`.
    """
    decoder = as_decoder(model, drafter, processors, verifier, backend)
    check_state(state, decoder)
    active = setting("active", active, bool)
    return _step(decoder, state, active)


@jit_with_state
def _step(decoder: Decoder, state: DecodingState, active: PerRowBool) -> Round:
    controller, rows = decoder.controller, per_row("active", active, state.output.lengths.shape)
    choice = controller.choose(state.drafter_state, state.output, rows, refilled=False)
    if choice is None:
        return run_round(decoder, state, rows)
    decoders, depth = [*map(decoder.at_length, controller.lengths)], decoder.max_depth
    longest = jax.eval_shape(functools.partial(run_round, decoders[-1]), state, rows).tree
    size = longest.tokens.shape[1]

    def run(decoder: Decoder, state: DecodingState) -> Round:
        state, tree, verdict = run_round(decoder, state, rows)
        verdict = jax.tree.map(lambda leaf: _padded(leaf, depth + 1), verdict)
        tokens, parents = _padded(tree.tokens, size), _padded(tree.parents, size)
        tree = DraftTree(tokens, parents, tree.num_nodes, depth)
        return vary(Round(state, tree, verdict), varying_axes(state))

    branches = [functools.partial(run, each) for each in decoders]
    return jax.lax.switch(choice, branches, decoder.prepared(state, rows, choice))


def _padded(leaf: Array, size: int) -> Array:
    """`leaf` padded along its second axis, if any: ids with -1, and log-probs with 0."""
    if leaf.ndim == 1:
        return leaf
    blank = 0 if jnp.issubdtype(leaf.dtype, jnp.floating) else -1
    return jnp.pad(leaf, ((0, 0), (0, size - leaf.shape[1])), constant_values=blank)
