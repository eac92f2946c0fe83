"""Finds each row's cutoff by bisecting on the bits of its logit."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.mesh import axis_names
from jaxspec.core.params import SamplingParams
from jaxspec.ops.types import Cutoff
from jaxspec.ops.vocabulary import WHOLE, Vocabulary
from jaxspec.ops.weights import log_weights, valid_params
from jaxspec.ops.xla.chunks import nth_true

# Rounding must not undo a boundary that is met exactly, such as top_p = 0.75 on
# (0.5, 0.25, ...), so a mass or a ratio this close to its threshold counts as reaching it.
SLACK = 2.0**-22
_LONG_ROW = 2**14


def find_cutoff(
    logits: Float[Array, "*R V"],
    params: SamplingParams,
    *,
    vocab_size: int,
    details: bool,
    vocab: Vocabulary = WHOLE,
) -> Cutoff:
    rows = logits.shape[:-1]
    long_rows = vocab_size >= _LONG_ROW and logits.size > logits.shape[-1]
    if not long_rows or jax.default_backend() != "cpu" or vocab != WHOLE:
        return _find_cutoff(logits, params, vocab, vocab_size, details)
    # One at a time, a row stays in the CPU's cache for all the passes of its bisection.
    flat = logits.reshape(-1, logits.shape[-1]), jax.tree.map(jnp.ravel, params.broadcast(rows))
    found = lax.map(lambda row: _find_cutoff(row[0], row[1], vocab, vocab_size, details), flat)
    return jax.tree.map(lambda field: field.reshape(rows), found)


def _find_cutoff(
    logits: Float[Array, "*R V"],
    params: SamplingParams,
    vocab: Vocabulary,
    vocab_size: int,
    details: bool,
) -> Cutoff:
    """Each filter names a last logit and how many of its ties to keep; the strictest wins."""
    dtype = logits.dtype
    logits = vocab.fit(logits, vocab_size, -jnp.inf).astype(jnp.float32)
    params = params.broadcast(logits.shape[:-1])
    peak = vocab.max(logits)
    # Some CPU reductions drop NaNs, so the maximum cannot be trusted to carry them.
    ok = valid_params(params) & (peak > -jnp.inf) & ~vocab.any(jnp.isnan(logits))
    exponents = log_weights(logits, peak, params.temperature)
    weights = jnp.exp(exponents)
    unrolled = _needs_straight_code(vocab)

    def total(amounts: Array | int, where: Array) -> Float[Array, "..."]:
        return vocab.sum(jnp.where(where, amounts, 0), jnp.float32)

    def select(amounts: Array | int, target: Array, rows: Array) -> tuple[Array, Array]:
        """The logit at which `amounts`, summed in rank order, reach `target`; and its ties."""

        def search() -> tuple[Array, Array]:
            value = _highest(
                lambda v: total(amounts, logits >= v[..., None]) >= target, dtype, ok, unrolled
            )
            tied = logits == value[..., None]
            each = vocab.max(jnp.where(tied, amounts, 0))
            ties = jnp.ceil((target - total(amounts, logits > value[..., None])) / each)
            return value, jnp.clip(ties, 1, total(1, tied))

        if unrolled:
            return search()
        return lax.cond(jnp.any(rows & ok), search, lambda: (peak, jnp.ones_like(peak)))

    def stricter(old: tuple[Array, Array], new: tuple[Array, Array], rows: Array) -> tuple:
        rows &= (new[0] > old[0]) | ((new[0] == old[0]) & (new[1] < old[1]))
        return jnp.where(rows, new[0], old[0]), jnp.where(rows, new[1], old[1])

    def kept_total(amounts: Array | int, each: Array | int, last: tuple[Array, Array]) -> Array:
        value, ties = last[0][..., None], last[1]
        return total(amounts, logits > value) + each * jnp.minimum(ties, total(1, logits == value))

    def kept_mass(last: tuple[Array, Array]) -> Array:
        each = jnp.exp(log_weights(last[0][..., None], peak, params.temperature))[..., 0]
        return kept_total(weights, each, last)

    all_ties = jnp.full_like(peak, vocab_size)
    last = jnp.where(peak == jnp.inf, peak, jnp.finfo(jnp.float32).min), all_ties

    greedy = (params.temperature == 0) | (params.top_k == 1) | (params.top_p == 0)
    last = stricter(last, (peak, jnp.ones_like(peak)), greedy)

    by_count = ~greedy & (params.top_k > 0) & (params.top_k < vocab_size)
    last = stricter(last, select(1, params.top_k.astype(jnp.float32), by_count), by_count)

    by_mass = ~greedy & (params.top_p < 1)
    target = jnp.maximum(params.top_p * kept_mass(last) * (1 - SLACK), 1)
    last = stricter(last, select(weights, target, by_mass), by_mass)

    likely = exponents >= (jnp.log(params.min_p) * (1 + SLACK))[..., None]
    least_likely = vocab.min(jnp.where(likely, logits, jnp.inf))
    last = stricter(last, (jnp.minimum(least_likely, peak), all_ties), params.min_p > 0)

    value, ties = last
    index = nth_true(logits == value[..., None], ties.astype(jnp.int32), vocab)
    found = value, jnp.minimum(index, vocab_size - 1), peak, kept_mass(last), ok
    if not details:
        return Cutoff(*found)
    return Cutoff(
        *found,
        kept=jnp.where(ok, kept_total(1, 1, last), 0).astype(jnp.int32),
        total=vocab.sum(weights),
        raw_total=vocab.sum(jnp.exp(log_weights(logits, peak, 1.0))),
    )


def _needs_straight_code(vocab: Vocabulary) -> bool:
    """Whether to keep collectives out of loops and branches.

    XLA's CPU runtime lets other collectives overtake those, and cannot tell `shard_map`'s apart,
    so devices would exchange the wrong buffers.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return jax.default_backend() == "cpu" and not axis_names(vocab.axis).isdisjoint(manual)


def _highest(
    holds: Callable[[Array], Array], dtype: jnp.dtype, like: Bool[Array, "*R"], unrolled: bool
) -> Float[Array, "*R"]:
    """The highest value of `dtype` at which `holds`, or -inf. It must hold at all lower ones."""
    bits = jnp.finfo(dtype).bits
    integer = jnp.dtype(f"int{bits}")
    infinity = lax.bitcast_convert_type(jnp.array(jnp.inf, dtype), integer).astype(jnp.int32)

    def value_of(rank: Int[Array, "..."]) -> Float[Array, "..."]:
        magnitude = jnp.abs(jnp.clip(rank, -infinity, infinity)).astype(integer)
        value = lax.bitcast_convert_type(magnitude, dtype).astype(jnp.float32)
        return jnp.where(rank < 0, -value, value)

    def try_bit(step: Array, rank: Array) -> Array:
        # At 32 bits the first step wraps around, from the lowest integer to 0, as intended.
        higher = rank + (jnp.int32(1) << (bits - 1 - step).astype(jnp.int32))
        return jnp.where(holds(value_of(higher)), higher, rank)

    lowest = jnp.full_like(like, jnp.iinfo(integer).min, dtype=jnp.int32)
    return value_of(lax.fori_loop(0, bits, try_bit, lowest, unroll=unrolled))
