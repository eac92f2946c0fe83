"""Draws one token a row."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxspec import ops
from jaxspec.core.checks import flag, per_row
from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.ops import Sample, Seeds
from jaxspec.sampling.arguments import checked_rows, checked_seeds, row_setting


def sample(
    key: Any,
    logits: Any,
    params: Any = None,
    *,
    position: Any = 0,
    active: Any = None,
    logprobs: Any = False,
    vocab_size: Any = None,
    vocab_axis: Any = None,
    backend: str = "auto",
) -> Sample:
    """Draws a token from each row's tempered and filtered distribution.

    Args:
        key: One key, from which each row's is derived by its index, or one key a request.
        logits: `[B, V]`, or any leading shape, in float32, bfloat16 or float16.
        params: A `SamplingParams`. None samples the logits as they are.
        position: Where in its output each row is drawing; a scalar or `[B]`. One key serves a
            whole generation, since draws at different positions are independent.
        active: `[B]` booleans. An inactive row gives -1 and stays `ok`.
        logprobs: Whether to fill in the result's log-probs and `kept`. The tokens are the same.
        vocab_size: The number of real ids, if the logits are padded.
        vocab_axis: Inside `shard_map`, the mesh axis that the vocabulary is split along.
        backend: "auto", "xla" or "pallas"; see `backend_info`.
    """
    logits, params, size = checked_rows(logits, params, vocab_size, backend, vocab_axis)
    seeds = checked_seeds(key, position, logits.shape[:-1], vocab_axis)
    active = row_setting("active", active, bool, logits.shape[:-1])
    return _sample(
        logits,
        params,
        seeds,
        active,
        vocab_size=size,
        vocab_axis=vocab_axis,
        details=flag("logprobs", logprobs),
        backend=backend,
    )


@jit_on_mesh(["logits"], static_argnames=("vocab_size", "vocab_axis", "details", "backend"))
def _sample(
    logits: Array, params: SamplingParams, seeds: Seeds, active: Array | None, **options: Any
) -> Sample:
    drawn = ops.run("draw", logits, params, seeds, **options)
    if active is None:
        return drawn
    active = per_row("active", active, drawn.tokens.shape)
    blanked = jax.tree.map(lambda field: jnp.where(active, field, jnp.zeros_like(field)), drawn)
    return dataclasses.replace(
        blanked, tokens=jnp.where(active, drawn.tokens, -1), ok=drawn.ok | ~active
    )
