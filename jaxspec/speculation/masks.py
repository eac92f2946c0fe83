"""Tree masks in the forms that other libraries' attention kernels use."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import require, setting, static_int
from jaxspec.core.jax_utils.modes import jit, standard_promotion
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.types import BoolArrayLike, IntArrayLike, IntLike

_WORD_BITS = 32


@standard_promotion
def pack_mask(mask: BoolArrayLike) -> Int[Array, "... W"]:
    """Packs booleans `[..., N]` into int32 words: column `j` is bit `j % 32` of word `j // 32`."""
    mask = _at_least_1d("mask", mask, bool)
    *rows, size = mask.shape
    words = -(-size // _WORD_BITS)
    padded = jnp.pad(mask, [(0, 0)] * len(rows) + [(0, words * _WORD_BITS - size)])
    bits = padded.reshape(*rows, words, _WORD_BITS).astype(jnp.int32)
    return jnp.sum(bits << jnp.arange(_WORD_BITS, dtype=jnp.int32), axis=-1, dtype=jnp.int32)


@standard_promotion
def unpack_mask(words: IntArrayLike, size: IntLike) -> Bool[Array, "... N"]:
    """The first `size` columns of a mask that `pack_mask` packed."""
    words = _at_least_1d("words", words, int)
    columns = jnp.arange(static_int("size", size, 0, words.shape[-1] * _WORD_BITS))
    return (words[..., columns // _WORD_BITS] >> columns % _WORD_BITS) & 1 == 1


@standard_promotion
def parents_from_positions(positions: IntArrayLike) -> Int[Array, "B N"]:
    """The parents of nodes listed depth first, from their position ids `[B, N]`.

    A node's parent is the nearest earlier node with a smaller position, or -1 if there is none.
    Concrete positions are checked to be exactly one past their parents'.
    """
    positions = jnp.asarray(setting("positions", positions, int))
    if positions.ndim != 2 or positions.shape[1] == 0:
        raise ValueError(f"positions must have shape [B, N] with N >= 1; got {positions.shape}")
    parents = nearest_smaller(positions)
    steps = jnp.where(parents >= 0, positions - gather(positions, parents), 1)
    require("each step from a parent's entry in positions", steps, lambda n: n == 1, "1")
    return parents


def mask_from_positions(positions: IntArrayLike) -> Bool[Array, "B N N"]:
    """Which nodes are each node's ancestors, or itself, under `parents_from_positions`."""
    return _ancestors(parents_from_positions(positions))


@jit
def nearest_smaller(values: Int[Array, "B N"]) -> Int[Array, "B N"]:
    """The index of the last smaller value before each one, or -1."""
    index = jnp.arange(values.shape[1], dtype=jnp.int32)
    smaller = (values[:, None] < values[..., None]) & (index < index[:, None])
    return jnp.max(jnp.where(smaller, index, -1), axis=-1)


@jit
def _ancestors(parents: Int[Array, "B N"]) -> Bool[Array, "B N N"]:
    # In a depth-first listing, a subtree ends at the first node that hangs from above it.
    index = jnp.arange(parents.shape[1])
    leaves_subtree = (index[:, None] > index) & (parents[..., None] < index)
    return (index[:, None] >= index) & (jnp.cumsum(leaves_subtree, axis=1) == 0)


def _at_least_1d(name: str, value: object, kind: type) -> Array:
    array = jnp.asarray(setting(name, value, kind))
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis; got a scalar")
    return array
