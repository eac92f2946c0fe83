"""Finds the cutoff of any row by bisection: each pass over the row narrows a range of logits.

The range is kept as ranks, which are integers with the order of the logits' own floats.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxspec.core.jax_utils.rows import select
from jaxspec.ops.logits.types import in_prefix
from jaxspec.ops.logits.xla import control
from jaxspec.ops.logits.xla.chunks import in_whole_parts, nth_true, row_sums
from jaxspec.ops.logits.xla.row import LOWEST, KeptPrefix, SummarisedRows

Amounts = Callable[[Float[Array, "*R n"]], Float[Array, "*R n"]]


class _LastKept(NamedTuple):
    """The logit and the id of the last token that a filter keeps."""

    value: Float[Array, "*R"]
    last_id: Int[Array, "*R"]

    def or_stricter(self, other: "_LastKept") -> "_LastKept":
        """Whichever of the two keeps fewer tokens."""
        longer = in_prefix(other.value, other.last_id, self.value, self.last_id)
        return _LastKept(*(jnp.where(longer, *pair) for pair in zip(other, self, strict=True)))


class _Range(NamedTuple):
    """The ranks between which the cutoff lies, and the count or mass above them."""

    low: UInt32[Array, "*R"]
    high: UInt32[Array, "*R"]
    above: Float[Array, "*R"]


def search(row: SummarisedRows, needed: Bool[Array, "*R"], *, counted: bool) -> KeptPrefix:
    """What the filters keep in the `needed` rows; with its `size` only if `counted`."""
    # The bits that one pass settles. A CPU pays for each comparison, an accelerator for each read.
    bits = 1 if control.on_cpu() else 3
    if bits > 1:
        row = replace(row, logits=in_whole_parts(row.logits, row.vocab))
    vocab, all_ties = row.vocab, jnp.full_like(row.top_k, row.size - 1, jnp.int32)

    def apply_filter(
        stage: Array, inputs: tuple[SummarisedRows, Array], kept: KeptPrefix
    ) -> KeptPrefix:
        """Top-k at stage 0, then top-p and min-p. They share the code, which is slow to compile."""
        (row, needed), by_mass, last = inputs, stage == 1, _LastKept(kept.value, kept.last_id)
        # Even a whole vocabulary of tokens this light would weigh less than top-p drops.
        light = row.peak + row.temperature * (jnp.log((1 - row.top_p) * kept.mass / row.size) - 0.1)
        low = jnp.where(by_mass & (light > last.value), light, last.value)
        target = jnp.where(by_mass, row.top_p * kept.mass, row.top_k)
        filtered = needed & jnp.where(by_mass, row.top_p < 1, row.top_k > 0)
        low = jnp.where(filtered, low, jnp.inf)  # The other rows then have nothing to search.

        def amounts(logits: Array) -> Array:
            return jnp.where(by_mass, row.weights(logits), 1)

        def cut(_: Array) -> _LastKept:
            return _select(row, amounts, target, low, bits)

        uncut = _LastKept(jnp.full_like(row.peak, LOWEST), all_ties)
        found = last.or_stricter(control.where_needed(filtered, cut, uncut, vocab))
        found = found.or_stricter(_LastKept(jnp.where(by_mass, row.floor, LOWEST), all_ties))
        return select(filtered | by_mass, measured(row, *found, counted=counted), kept)

    lowest = jnp.where(row.peak == jnp.inf, row.peak, LOWEST)
    everything = KeptPrefix(lowest, all_ties, row.total, all_ties if counted else None)
    has_top_k = jnp.any(needed & (row.top_k > 0))
    return control.in_two_stages(apply_filter, (row, needed), everything, has_top_k, vocab)


def measured(
    row: SummarisedRows, value: Float[Array, "*R"], last_id: Int[Array, "*R"], *, counted: bool
) -> KeptPrefix:
    """The prefix that ends with the token `last_id`, whose logit is `value`."""
    kept = in_prefix(row.logits, row.vocab.ids(row.logits), value[..., None], last_id[..., None])
    mass = row.vocab.sum(jnp.where(kept, row.weights(row.logits), 0))
    return KeptPrefix(value, last_id, mass, row.vocab.sum(kept, jnp.int32) if counted else None)


def _select(
    row: SummarisedRows, amounts: Amounts, target: Array, low: Array, bits: int
) -> _LastKept:
    """The token at which `amounts`, summed in rank order, reach `target`.

    Its logit must be known to be at least `low`.
    """
    dtype, vocab = row.logits.dtype, row.vocab
    # On an accelerator, reading stored amounts costs more than computing them in each pass.
    stored = amounts(row.logits) if control.on_cpu() else None

    def narrow(old: _Range) -> _Range:
        ranks, each = _ranks_to_try(old, bits), amounts(row.logits) if stored is None else stored
        bars = jnp.split(_value_of(ranks, dtype), ranks.shape[-1], -1)
        sums = row_sums([jnp.where(row.logits >= bar, each, 0) for bar in bars], vocab)
        reaches = sums >= target[..., None]
        low = jnp.max(jnp.where(reaches, ranks, old.low[..., None]), axis=-1)
        high = jnp.min(jnp.where(reaches, old.high[..., None], ranks - 1), axis=-1)
        above = jnp.maximum(old.above, jnp.max(jnp.where(reaches, 0, sums), axis=-1))
        # If the target needs every token down to `low`, they are all kept and the search ends.
        spare = jnp.min(jnp.where(reaches, sums, jnp.inf), axis=-1) - target
        whole = spare < amounts(_value_of(low[..., None], dtype))[..., 0]
        new = _Range(low, jnp.where(whole, low, high), jnp.where(whole, -jnp.inf, above))
        return select(old.low < old.high, new, old)

    # One rank lower, since rounding to the logits' dtype may raise it.
    start = jnp.maximum(_rank_of(low, dtype) - 1, _rank_of(float(jnp.finfo(dtype).min), dtype))
    found = _Range(start, _rank_of(row.peak, dtype), jnp.zeros_like(target))
    passes = math.ceil(jnp.finfo(dtype).bits / bits)
    found = control.repeat(narrow, found, lambda found: found.low < found.high, passes, vocab)

    value = _value_of(found.low[..., None], dtype)
    ties = jnp.clip(jnp.ceil((target - found.above) / amounts(value)[..., 0]), 1, row.size)
    index = nth_true(row.logits == value, ties, vocab)
    return _LastKept(value[..., 0], jnp.minimum(index, row.size - 1))


def _ranks_to_try(among: _Range, bits: int) -> UInt32[Array, "... n"]:
    """The ranks at which to split a range: one for each value of its first `bits` open bits."""
    low, high = among.low[..., None], among.high[..., None]
    shift = jnp.maximum(32 - lax.clz(low ^ high), bits) - bits
    # The digit 0 becomes the rank just above `low`. That ends the search early if logits tie
    # there, as those widened from 16 bits do.
    digits = jnp.arange(1 if bits == 1 else 0, 2**bits, dtype=jnp.uint32)
    return jnp.clip((((high >> shift) >> bits << bits) + digits) << shift, low + 1, high)


def _rank_of(value: Array | float, dtype: DTypeLike) -> UInt32[Array, "..."]:
    """An integer with the order of the values of `dtype`."""
    value, bits = jnp.asarray(value).astype(dtype), jnp.finfo(dtype).bits
    magnitude = lax.bitcast_convert_type(jnp.abs(value), f"uint{bits}").astype(jnp.uint32)
    return jnp.uint32(2 ** (bits - 1)) + jnp.where(value < 0, -magnitude, magnitude)


def _value_of(rank: UInt32[Array, "..."], dtype: DTypeLike) -> Float[Array, "..."]:
    """The inverse of `_rank_of`, in float32."""
    bits = jnp.finfo(dtype).bits
    zero = jnp.uint32(2 ** (bits - 1))
    magnitude = jnp.where(rank < zero, zero - rank, rank - zero).astype(f"uint{bits}")
    value = lax.bitcast_convert_type(magnitude, dtype).astype(jnp.float32)
    return jnp.where(rank < zero, -value, value)
