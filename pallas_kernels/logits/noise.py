"""Threefry-2x32 (Salmon et al., 2011), and draws from its bits by exponential races.

In a race each entry gets a random speed, and the largest weight times speed wins. That is the
Gumbel-max trick without the logarithms.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_kernels import simt
from pallas_kernels.launch import Place
from pallas_kernels.simt import CHUNK, Ref

Key = tuple[Array, Array]

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SeedRefs:
    """Keys `uint32[n, 2]` and positions `int32[m]`, where `n` and `m` divide the number of rows.

    With a `request_tag`, there is one key, and a row's own is its hash of `(request_tag, row)`.
    """

    words: Ref
    position: Ref
    request_tag: int | None = dataclasses.field(metadata={"static": True})

    def address(self, place: Place) -> tuple[Key, Array]:
        """Inside a kernel: the row's request key and position."""
        key = place.read(self.words, 0), place.read(self.words, 1)
        position = place.read(self.position)
        if self.request_tag is not None:
            key = threefry(key, np.uint32(self.request_tag), place.row)
        return key, position


def threefry(key: Key, high: ArrayLike, low: ArrayLike) -> Key:
    """The hash that JAX's own keys use."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    left = jnp.asarray(high).astype(jnp.uint32) + schedule[0]
    right = jnp.asarray(low).astype(jnp.uint32) + schedule[1]
    for block in range(1, 6):
        for rotation in _ROTATIONS[(block - 1) % 2]:
            left += right
            right = ((right << rotation) | (right >> (32 - rotation))) ^ left
        left += schedule[block % 3]
        right += schedule[(block + 1) % 3] + block
    return left, right


def node_key(address: tuple[Key, Array], tag: int, node: Array) -> Key:
    """The key of a draw at a node, given the row's `address` and its role's tag at node 0."""
    request, position = address
    return threefry(request, node.astype(jnp.uint32) + np.uint32(tag), position)


def uniform(key: Key) -> Array:
    return (key[0] >> 8).astype(jnp.float32) * 2.0**-24


def race_speeds(key: Key, attempt: ArrayLike, chunks: int) -> list[Array]:
    """Reciprocals of exponential variates: one a chunk, and one for each token of a chunk."""
    counters = simt.iota(simt.padded((chunks + CHUNK) // 2))
    return [
        _speed(bits) for bits in simt.regroup(threefry(key, attempt, counters), (chunks, CHUNK))
    ]


def race(weights: Array, speeds: Array) -> Array:
    """Draws an index in proportion to `weights`: the first with the best score; 0 if all are 0."""
    # Floats of one sign order as their bits do, and a warp reduces integers in one instruction.
    scores = jnp.where(weights > 0, lax.bitcast_convert_type(weights * speeds, jnp.int32), -1)
    return jnp.min(jnp.where(scores == jnp.max(scores), simt.iota(weights.size), weights.size))


def _speed(bits: Array) -> Array:
    # An unlikely entry wins by a tiny time, and near 0 this uniform keeps all 32 bits.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform  # The series of -log(1 - u), for where the hardware's log is too coarse.
    for power in (7, 6, 5, 4, 3, 2):
        series = uniform * (1 + series * ((power - 1) / power))
    root = lax.rsqrt(jnp.where(uniform < 0.125, series, -lax.log(1 - uniform)))
    return root * root
