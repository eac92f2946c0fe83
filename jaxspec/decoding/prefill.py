"""Runs given tokens through a model, a chunk at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.drafter import Drafter, TargetPass, target_layers
from jaxspec.core.mesh import vary, varying_axes
from jaxspec.core.model import Block, Model
from jaxspec.core.rows import check_batch_first
from jaxspec.core.sequences import FinishReason, Sequences
from jaxspec.core.types import PyTree

CHUNK_SIZE = 256


def prefill(
    model: Model, sequences: Sequences, drafter: Drafter | None = None, chunk_size: int = CHUNK_SIZE
) -> tuple[PyTree, PyTree]:
    """The model's cache and the drafter's state, after all but the last token of each prompt."""
    batch_size, width = sequences.prompts.shape
    capacity = min(sequences.total_capacity, model.context_length or sequences.total_capacity)
    cache = model.init_cache(batch_size, capacity)
    drafter_state = None if drafter is None else drafter.init(model, sequences)
    check_batch_first("the model's cache", cache, batch_size)
    check_batch_first("the drafter's state", drafter_state, batch_size)
    cached, size = jnp.zeros(batch_size, jnp.int32), min(chunk_size, width)
    return prefill_from(cached, (cache, drafter_state), model, sequences, drafter, size)


def prefill_from(
    cached: Int[Array, " B"],
    memory: tuple[PyTree, PyTree],
    model: Model,
    sequences: Sequences,
    drafter: Drafter | None,
    size: int,
) -> tuple[PyTree, PyTree]:
    """Takes a cache and a drafter's state from a row's first `cached` tokens to all but its last.

    That token is the next round's root. No logits are computed, and the work follows the row that
    lacks most, in chunks of `size`.
    """
    batch_size = len(cached)
    lengths = jnp.where(sequences.finish_reason == FinishReason.INVALID, 0, sequences.total_lengths)
    lengths = jnp.maximum(lengths - 1, cached)
    nodes = jax.lax.broadcasted_iota(jnp.int32, (batch_size, size), 1)
    causal = nodes[:, :, None] >= nodes[:, None]

    def run_chunk(index: Array | int, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        cache, drafter_state = carry
        start = jnp.minimum(cached + index * size, lengths)
        count = jnp.minimum(size, lengths - start)
        positions = start[:, None] + nodes
        block = Block(_tokens_at(sequences, positions), positions, causal)
        output = model.forward(cache, block, layers=target_layers(drafter))
        if drafter is not None:
            seen = TargetPass(
                tokens=block.tokens,
                positions=positions,
                mask=causal,
                hidden=output.hidden,
                layers=output.layers,
                logits=None,
                path=nodes,
                next_tokens=_tokens_at(sequences, positions + 1),
                count=count,
            )
            drafter_state = drafter.prefill(drafter_state, model, seen)
        return model.commit(cache, output.pending, nodes, count), drafter_state

    memory = vary(memory, varying_axes(sequences))
    return jax.lax.fori_loop(0, -(-(lengths - cached).max() // size), run_chunk, memory)


def _tokens_at(sequences: Sequences, positions: Array) -> Array:
    return jnp.maximum(sequences.at(positions), 0)
