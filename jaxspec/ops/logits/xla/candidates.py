"""Describes each row's filtered distribution: its best tokens in rank order, and its entropy."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxspec.core.checks import per_row
from jaxspec.ops.backend import is_partitioned
from jaxspec.ops.logits.types import Candidates, Cutoff, LogitRows
from jaxspec.ops.logits.vocabulary import Vocabulary
from jaxspec.ops.logits.weights import finite_log_weights, kept_weights
from jaxspec.ops.logits.xla.cutoff import find_cutoff, ranked


def select_sorted(rows: LogitRows, *, limit: int) -> Candidates:
    """The first `limit` tokens that the filters keep, with their probabilities."""
    return best_kept(rows, find_cutoff(rows, details=True), limit)


def best_kept(rows: LogitRows, cutoff: Cutoff, limit: int) -> Candidates:
    """The first `limit` tokens of the prefix that `cutoff` keeps."""
    assert cutoff.kept is not None
    vocab = rows.vocab
    logits = vocab.fit(rows.logits, rows.size, -jnp.inf)
    values, ids = (
        _best(logits, limit) if vocab.axis is None else _best_of_shards(logits, limit, vocab)
    )
    probs = kept_weights(values, ids, cutoff, rows.params.temperature) / cutoff.mass[..., None]
    padding = [(0, 0)] * (ids.ndim - 1) + [(0, limit - ids.shape[-1])]
    kept = jnp.arange(limit) < cutoff.kept[..., None]
    return Candidates(
        probs=jnp.where(kept, jnp.pad(probs, padding), 0),
        tokens=jnp.where(kept, jnp.pad(ids, padding), -1),
        kept=cutoff.kept,
        ok=cutoff.ok,
    )


def _best(values: Float[Array, "*R V"], limit: int) -> tuple[Array, Int[Array, "*R n"]]:
    """The `limit` best values of a row and their indices, in rank order."""
    if not is_partitioned(values):
        return ranked(values, limit)
    # For top_k, XLA gathers every row on every device. A sort stays where its rows are.
    index = lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    negated, index = lax.sort_key_val(-values.astype(jnp.float32), index)
    return -negated[..., :limit], index[..., :limit]


def _best_of_shards(
    logits: Float[Array, "*R V"], limit: int, vocab: Vocabulary
) -> tuple[Array, Int[Array, "*R n"]]:
    """`_best` across shards. They stand in order of id, so ties still go to the lower id."""
    values, index = _best(logits, limit)
    own = values, vocab.start(logits) + index
    values, ids = lax.all_gather(own, vocab.axis, axis=logits.ndim - 1, tiled=True)
    values, places = _best(values, limit)
    # The shards agree already, but only a reduction tells `shard_map` so.
    return lax.pmax((values, jnp.take_along_axis(ids, places, axis=-1)), vocab.axis)


def entropies(rows: LogitRows, cutoff: Cutoff) -> tuple[Float[Array, "*R"], Float[Array, "*R"]]:
    """The entropy with the filters and without; differentiable, with the kept set fixed."""
    vocab, temperature = rows.vocab, rows.params.temperature
    logits = vocab.fit(rows.logits, rows.size, -jnp.inf)
    exponents = finite_log_weights(logits, cutoff, temperature)

    def entropy(weights: Array) -> Array:
        mass, moment = vocab.sum(weights), vocab.sum(weights * exponents)
        return jnp.where(cutoff.ok, jnp.log(mass) - moment / mass, jnp.nan)

    weights = jnp.exp(exponents)
    filtered = entropy(jnp.where(cutoff.keeps(logits, vocab.ids(logits)), weights, 0))
    greedy = per_row("temperature", temperature, rows.shape) == 0
    return filtered, jnp.where(greedy, filtered, entropy(weights))
