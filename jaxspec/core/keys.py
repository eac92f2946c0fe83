"""Addressed randomness: a draw's key is a function of its request, position, role and node.

A derivation is one Threefry block, like `jax.random.fold_in`, but with a large tag in the
counter's high word. `fold_in`, `split` and `bits` leave that word near zero, so no key or number
that a user derives from the same key coincides with one of ours.
"""

import enum
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray, Shaped, UInt32

from jaxspec.core.checks import per_row, require, setting, static_int
from jaxspec.core.jax_utils.mesh import axis_names, jit_on_mesh, vary, varying_axes
from jaxspec.core.types import AnyArray, IntLike, KeyLike, PerRowInt, VocabAxis

REQUEST_TAG = 0x9E3779B9
DRAW_TAG = 0xC2000000  # The low 24 bits are left for the role and the node.
_DIGEST_TAG = 0xB7E15162
_NODE_BITS = 20
_NODES = 1 << _NODE_BITS
_OUT_OF_RANGE = 8 << _NODE_BITS  # No role has this bit.


class Role(enum.IntEnum):
    """What a draw decides. Draws of different roles are independent."""

    TOKEN = 0
    """A plain or `match` draw, at its position in the output."""
    DRAFT = 1
    """A sampled draft. This role and the next two take the round's starting position."""
    ACCEPT = 2
    """Whether a draft is accepted."""
    RESIDUAL = 3
    """The token that ends a round of rejection sampling: the redraw or the bonus."""
    SAMPLE = 4
    """One of several samples of a request, with the sample's index as the position."""


def key_words(key: KeyLike) -> UInt32[Array, "... 2"]:
    """Two Threefry words for each key: typed keys of any kind, or the raw ones of `PRNGKey`."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(key)
    elif dtype == np.uint32 and (key.shape[-1:] == (2,) or _is_raw_key(key)):
        words = jnp.asarray(key)
    else:
        got = repr(key) if dtype is None else f"{dtype}{list(key.shape)}"
        raise TypeError(f"key must come from jax.random.key or jax.random.PRNGKey; got {got}")
    return words if words.shape[-1] == 2 else _digest(words)


def _is_raw_key(words: AnyArray) -> bool:
    """Whether `words` is as wide as a raw key of JAX's default kind."""
    return words.shape[-1:] == jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0))).shape


@jit_on_mesh(["words"], inline=True)
def _digest(words: UInt32[Array, "... W"]) -> UInt32[Array, "... 2"]:
    """Hashes keys of another width down to two words."""
    # The key's own generator will not do: under `vmap`, `rbg` draws from the first key alone.
    digest = jnp.zeros(2, jnp.uint32)
    for word in jnp.unstack(words, axis=-1):
        digest = derive(digest, np.uint32(_DIGEST_TAG), word)
    return digest


def check_key_shape(words: UInt32[Array, "... 2"], rows: tuple[int, ...]) -> None:
    """Raises unless `words` holds one key, or one for each row."""
    if words.shape[:-1] not in ((), rows):
        raise ValueError(
            f"key must be one key or one a row, shape {rows}; got shape {words.shape[:-1]}"
        )


def check_key_in_shards(
    words: UInt32[Array, "... 2"], rows: tuple[int, ...], vocab_axis: VocabAxis = None
) -> None:
    """Inside `shard_map`, raises unless rows have their own noise, and a row's shards share it."""
    varying, vocab = varying_axes(words), axis_names(vocab_axis)
    if varying & vocab:
        raise ValueError(
            f"key must be the same all along vocab_axis={vocab_axis!r}; got one that varies"
        )
    mesh = jax.sharding.get_abstract_mesh()
    shared = [
        name for name in mesh.manual_axes if mesh.shape[name] > 1 and name not in varying | vocab
    ]
    if shared and rows and words.ndim == 1:
        raise ValueError(
            f"key must be one a row inside shard_map; got one key, which would give every device "
            f"along {shared} the same noise. Call request_keys(key, batch_size) outside, and split "
            "the result like the batch"
        )


@jit_on_mesh(["words"], static_argnames="size", inline=True)
def derive(
    words: UInt32[Array, "... 2"], tag: ArrayLike, counter: ArrayLike, size: int = 2
) -> UInt32[Array, "... size"]:
    """Hashes `(tag, counter)` under the keys `words`, into a key or just its first word.

    The arguments broadcast together.
    """
    high, low = (jnp.asarray(word).astype(jnp.uint32) for word in (tag, counter))
    operands = words[..., 0], words[..., 1], high, low
    # The primitive needs its operands to have one shape, and the same mapped axes.
    zeros = sum(operands) * 0

    def unrolled(*operands: Array) -> Array:
        # Without the barrier, XLA repeats the hash in each kernel that reads it.
        return lax.optimization_barrier(jnp.stack(_unrolled_threefry(*operands)[:size], axis=-1))

    def primitive(*operands: Array) -> Array:
        # Inside `shard_map`, it forgets along which axes its operands vary.
        halves = vary(threefry2x32_p.bind(*operands), varying_axes(operands))
        return jnp.stack(halves[:size], axis=-1)

    alike = [zeros + operand for operand in operands]
    return lax.platform_dependent(*alike, cpu=unrolled, default=primitive)


def _unrolled_threefry(key0: Array, key1: Array, high: Array, low: Array) -> list[Array]:
    """Threefry-2x32. On a CPU, JAX lowers its own as a loop that compiles ten times slower."""
    schedule = key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)
    high, low = high + key0, low + key1
    for block in range(1, 6):
        for bits in np.uint32([13, 15, 26, 6] if block % 2 else [17, 29, 16, 24]):
            high = lax.add(high, low)
            rotated = lax.shift_left(low, bits), lax.shift_right_logical(low, 32 - bits)
            low = lax.bitwise_xor(lax.bitwise_or(*rotated), high)
        high, low = high + schedule[block % 3], low + schedule[(block + 1) % 3] + block
    return [high, low]


def request_words(key: KeyLike, rows: tuple[int, ...]) -> UInt32[Array, "... 2"]:
    """The key data of `request_keys`, for rows of any shape."""
    words = key_words(key)
    check_key_shape(words, rows)
    if words.ndim > 1 or not rows:
        return words
    return words_by_index(words, jnp.arange(math.prod(rows)).reshape(rows))


def words_by_index(words: UInt32[Array, " 2"], index: ArrayLike) -> UInt32[Array, "... 2"]:
    """The key data of the requests at `index`, derived from one key that they all share."""
    return derive(words, np.uint32(REQUEST_TAG), index)


def request_keys(key: KeyLike, batch_size: IntLike) -> Shaped[PRNGKeyArray, " B"]:
    """One key a request: derived from a single key by row index, or `[B]` keys as they are.

    Passing the result to a step or to `generate` gives the same tokens as passing `key`.
    """
    words, rows = key_words(key), (static_int("batch_size", batch_size, 0),)
    check_key_in_shards(words, rows)
    return _wrap(request_words(words, rows))


def role_tag(role: Role) -> int:
    """The counter word that names a role, at node 0."""
    return DRAW_TAG | role << _NODE_BITS


def draw_tag(role: Role, node: ArrayLike = 0) -> UInt32[Array, "..."]:
    """The counter word that names a draw's role and node."""
    return np.uint32(role_tag(role)) + jnp.asarray(node).astype(jnp.uint32)


def draw_keys(
    keys: KeyLike, position: PerRowInt, role: Role, node: PerRowInt = 0
) -> Shaped[PRNGKeyArray, "..."]:
    """The keys of the draws at an address.

    Args:
        keys: `[B]` request keys.
        position: An integer from 0: a scalar or `[B]`, or `[B, N]` for several draws a request.
        role: What the draws decide.
        node: Likewise, and below 2**20. A traced node that is not gets a key that no valid address
            has.
    """
    words = key_words(keys)
    if not isinstance(role, int | np.integer) or role not in list(Role):
        raise TypeError(f"role must be a Role, such as Role.DRAFT; got {role!r}")
    positions, nodes = setting("position", position, int), setting("node", node, int)
    require("position", positions, lambda p: p >= 0, "at least 0")
    require("node", nodes, lambda n: (n >= 0) & (n < _NODES), f"from 0 to {_NODES - 1}")
    return _draw_keys(words, positions, Role(role), nodes)


@jit_on_mesh(["words", "position", "node"], static_argnames="role", inline=True)
def _draw_keys(
    words: UInt32[Array, "... 2"], position: ArrayLike, role: Role, node: ArrayLike
) -> Shaped[PRNGKeyArray, "..."]:
    shapes = (words.shape[:-1], jnp.shape(position), jnp.shape(node))
    rank = max(map(len, shapes))
    padded = [shape + (1,) * (rank - len(shape)) for shape in shapes]
    try:
        rows = jnp.broadcast_shapes(*padded)
    except ValueError:
        raise ValueError(
            f"keys, position and node must line up from the left, as [B] does with [B, N]; "
            f"got shapes {shapes}"
        ) from None
    node = per_row("node", node, rows).astype(jnp.uint32)
    tag = draw_tag(role, jnp.where(node < _NODES, node, node % _NODES | _OUT_OF_RANGE))
    return _wrap(derive(words.reshape(*padded[0], 2), tag, per_row("position", position, rows)))


def uniform(keys: KeyLike) -> Float[Array, "..."]:
    """One float32 in `[0, 1)` from each of `draw_keys`' results."""
    return (key_words(keys)[..., 0] >> 8).astype(jnp.float32) * 2.0**-24


def _wrap(words: UInt32[Array, "... 2"]) -> Shaped[PRNGKeyArray, "..."]:
    return jax.random.wrap_key_data(words, impl="threefry2x32")
