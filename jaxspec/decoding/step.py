"""A single round, for a loop of the user's own."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.checks import per_row, setting
from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.model import Model
from jaxspec.core.processor import Processor
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import Backend, PerRowBool
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.round import Round, run_round
from jaxspec.decoding.state import Decoder, DecodingState, as_decoder, check_state, jit_with_state


def step(
    state: DecodingState,
    model: Model,
    *,
    drafter: Drafter | None = None,
    processors: Sequence[Processor] = (),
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
