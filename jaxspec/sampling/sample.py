"""`sample`: draws one token from each row of logits."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxspec import ops
from jaxspec.core.checks import flag, per_row
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.core.types import (
    Backend,
    FloatArrayLike,
    IntLike,
    KeyLike,
    PerRowBool,
    PerRowInt,
    VocabAxis,
)
from jaxspec.ops import LogitRows, Sample, Seeds
from jaxspec.sampling.arguments import checked_rows, checked_seeds, row_setting


def sample(
    key: KeyLike,
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    *,
    position: PerRowInt | None = 0,
    active: PerRowBool | None = None,
    logprobs: bool = False,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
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
    rows = checked_rows(logits, params, vocab_size, backend, vocab_axis)
    seeds = checked_seeds(key, position, rows.shape, vocab_axis)
    active = row_setting("active", active, bool, rows.shape)
    return _sample(rows, seeds, active, flag("logprobs", logprobs))


@jit_on_mesh(["rows.logits"], static_argnames="details")
def _sample(rows: LogitRows, seeds: Seeds, active: PerRowBool | None, details: bool) -> Sample:
    drawn, _ = ops.draw(rows, seeds, details=details)
    if active is None:
        return drawn
    runs = per_row("active", active, rows.shape)
    blanked = jax.tree.map(lambda field: jnp.where(runs, field, jnp.zeros_like(field)), drawn)
    return dataclasses.replace(
        blanked, tokens=jnp.where(runs, drawn.tokens, -1), ok=drawn.ok | ~runs
    )
