"""Runs prompts through a model, a chunk at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.drafter import Drafter, TargetPass, target_layers
from jaxspec.core.mesh import vary, varying_axes
from jaxspec.core.model import Block, Model
from jaxspec.core.rows import check_batch_first
from jaxspec.core.sequences import Sequences
from jaxspec.core.types import PyTree

CHUNK_SIZE = 256


def prefill(
    model: Model, sequences: Sequences, drafter: Drafter | None = None, chunk_size: int = CHUNK_SIZE
) -> tuple[PyTree, PyTree]:
    """The model's cache and the drafter's state, after all but the last token of each prompt.

    That token is the first round's root. No logits are computed, and the work follows the longest
    prompt, not the capacity.
    """
    batch_size, width = sequences.prompts.shape
    size = min(chunk_size, width)
    lengths = jnp.where(sequences.running, sequences.prompt_lengths - 1, 0)
    nodes = jax.lax.broadcasted_iota(jnp.int32, (batch_size, size), 1)
    causal = nodes[:, :, None] >= nodes[:, None]

    def run_chunk(index: Array | int, carry: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        cache, drafter_state = carry
        start = jnp.minimum(index * size, lengths)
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

    capacity = min(sequences.total_capacity, model.context_length or sequences.total_capacity)
    cache = model.init_cache(batch_size, capacity)
    drafter_state = None if drafter is None else drafter.init(model, sequences)
    check_batch_first("the model's cache", cache, batch_size)
    check_batch_first("the drafter's state", drafter_state, batch_size)
    empty = vary((cache, drafter_state), varying_axes(sequences))
    return jax.lax.fori_loop(0, -(-lengths.max() // size), run_chunk, empty)


def _tokens_at(sequences: Sequences, positions: Array) -> Array:
    return jnp.maximum(sequences.at(positions), 0)
