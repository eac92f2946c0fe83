"""Runs given tokens through a model, a chunk at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.checks import static_int
from jaxspec.core.drafter import Drafter, TargetPass, reads_prompt_states, target_layers
from jaxspec.core.jax_utils.mesh import vary, varying_axes
from jaxspec.core.jax_utils.rows import check_batch_first
from jaxspec.core.limits import MAX_TOKENS
from jaxspec.core.model import Block, Model, ModelOutput
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.types import IntLike, PyTree
from jaxspec.models.caches.delta_state import committing
from jaxspec.models.caches.kv_cache import KVCache
from jaxspec.ops.backend import on_cpu

CHUNK_SIZE = 256
"""The default tokens of each row in a pass, where no more are known to pay."""
_TOKENS_PER_PASS = 2048  # An accelerator's products reach their full speed at about so many rows.


def prefill(
    model: Model,
    sequences: Sequences,
    drafter: Drafter | None,
    chunk_size: int | None,
    until: Int[Array, " B"] | None = None,
    only_prompts: bool = False,
) -> tuple[PyTree, PyTree]:
    """The model's cache and the drafter's state, after all but the last token of each prompt.

    Args:
        until: If given, they hold only so many tokens, and `prefill_from` can go on from there.
        only_prompts: Whether the rows are known to have no new tokens yet.
    """
    batch_size, width = sequences.prompts.shape
    capacity = min(sequences.total_capacity, model.context_length or sequences.total_capacity)
    cache = model.init_cache(batch_size, capacity)
    check_batch_first("the model's cache", cache, batch_size)
    drafter_state = _start_drafter(drafter, model, sequences)
    size = min(chunk_size or _default_chunk_size(cache, batch_size, width), width)
    cached = jnp.zeros(batch_size, jnp.int32)
    memory, one_pass = (cache, drafter_state), only_prompts and size == width
    return prefill_from(cached, memory, model, sequences, drafter, size, until, one_pass)


def as_chunk_size(size: IntLike | None) -> int | None:
    """The argument `prefill_chunk_size`, checked."""
    return None if size is None else static_int("prefill_chunk_size", size, 1, MAX_TOKENS)


def _default_chunk_size(cache: PyTree, batch_size: int, width: int) -> int:
    """Larger for few rows on an accelerator. A recurrent layer's cost grows with its square."""
    if on_cpu() or not isinstance(cache, KVCache):
        return CHUNK_SIZE
    # A prompt's last chunk is partly padding, which only a long prompt repays.
    most = _TOKENS_PER_PASS if width > 2 * _TOKENS_PER_PASS else _TOKENS_PER_PASS // 2
    return max(min(_TOKENS_PER_PASS // 2 ** (batch_size - 1).bit_length(), most), CHUNK_SIZE)


def prefill_after_prefix(
    cached: Int[Array, " B"],
    cache: PyTree,
    model: Model,
    sequences: Sequences,
    drafter: Drafter | None,
    size: int,
    prefix_size: int,
    until: Int[Array, " B"],
) -> tuple[PyTree, PyTree]:
    """`prefill`, on a cache that has each row's first `cached` tokens from elsewhere.

    The target does not run those tokens. The drafter reads them in chunks of `prefix_size`, with
    zeros for the target's hidden states.
    """

    def blank(block: Block) -> ModelOutput:
        shapes = jax.eval_shape(lambda: model.forward(cache, block, layers=target_layers(drafter)))
        return jax.tree.map(jnp.zeros_like, shapes)

    state = _start_drafter(drafter, model, sequences)
    if drafter is not None and not reads_prompt_states(drafter):
        span = 0 * cached, cached
        state = prefill_drafter(state, drafter, model, sequences, span, prefix_size, blank)
    return prefill_from(cached, (cache, state), model, sequences, drafter, size, until)


def prefill_drafter(
    state: PyTree,
    drafter: Drafter,
    model: Model,
    sequences: Sequences,
    span: tuple[Array, Array],
    size: int,
    output_of: Callable[[Block], ModelOutput],
) -> PyTree:
    """A drafter's state after each row's `span` of tokens. `output_of` stands in for the model."""

    def run(state: PyTree, block: Block, count: Array) -> PyTree:
        return drafter.prefill(
            state, model, _target_pass(sequences, block, output_of(block), count)
        )

    return _in_chunks(run, state, sequences, *span, size)


def prefill_from(
    cached: Int[Array, " B"],
    memory: tuple[PyTree, PyTree],
    model: Model,
    sequences: Sequences,
    drafter: Drafter | None,
    size: int,
    until: Int[Array, " B"] | None = None,
    one_pass: bool = False,
) -> tuple[PyTree, PyTree]:
    """Advances a cache and a drafter's state from a row's `cached` tokens to all but its last.

    The last token is the next round's root. No logits are computed. The number of passes, each of
    `size` tokens, is set by the row that lacks most.

    Args:
        until: If given, each row stops at that length.
        one_pass: Whether one is known to be enough. There is then no loop, whose tests would make
            the host wait for the device.
    """

    def run(memory: tuple[PyTree, PyTree], block: Block, count: Array) -> tuple[PyTree, PyTree]:
        cache, drafter_state = memory
        known = committing(model, cache, count)
        output = model.forward(known, block, layers=target_layers(drafter))
        seen = _target_pass(sequences, block, output, count)
        if drafter is not None:
            drafter_state = drafter.prefill(drafter_state, model, seen)
        return model.commit(cache, output.pending, seen.path, count), drafter_state

    lengths = jnp.where(sequences.finish_reason == FinishReason.INVALID, 0, sequences.total_lengths)
    end = lengths - 1 if until is None else until
    return _in_chunks(run, memory, sequences, cached, jnp.maximum(end, cached), size, one_pass)


def _start_drafter(drafter: Drafter | None, model: Model, sequences: Sequences) -> PyTree:
    state = None if drafter is None else drafter.init(model, sequences)
    check_batch_first("the drafter's state", state, len(sequences.tokens))
    return state


def _in_chunks(
    run: Callable[[PyTree, Block, Array], PyTree],
    carry: PyTree,
    sequences: Sequences,
    first: Int[Array, " B"],
    end: Int[Array, " B"],
    size: int,
    one_pass: bool = False,
) -> PyTree:
    """Calls `run` with each chunk of the tokens from `first` to `end`, and how many it holds."""
    nodes = jax.lax.broadcasted_iota(jnp.int32, (len(first), size), 1)
    causal = nodes[:, :, None] >= nodes[:, None]

    def run_chunk(index: Array | int, carry: PyTree) -> PyTree:
        start = jnp.minimum(first + index * size, end)
        positions = start[:, None] + nodes
        block = Block(_tokens_at(sequences, positions), positions, causal)
        return run(carry, block, jnp.minimum(size, end - start))

    carry = vary(carry, varying_axes(sequences))
    if one_pass:  # An empty cache is constant, and XLA would attend to it while it compiles.
        return run_chunk(0, jax.lax.optimization_barrier(carry))
    return jax.lax.fori_loop(0, -(-(end - first).max() // size), run_chunk, carry)


def _target_pass(
    sequences: Sequences, block: Block, output: ModelOutput, count: Array
) -> TargetPass:
    return TargetPass(
        **vars(block),
        hidden=output.hidden,
        layers=output.layers,
        logits=None,
        path=jax.lax.broadcasted_iota(jnp.int32, block.tokens.shape, 1),
        next_tokens=_tokens_at(sequences, block.positions + 1),
        count=count,
    )


def _tokens_at(sequences: Sequences, positions: Array) -> Array:
    return jnp.maximum(sequences.at(positions), 0)
