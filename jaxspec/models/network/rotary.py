"""Rotary position encoding that is as precise at the millionth token as at the first."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.models.network.config import TransformerConfig

_TURN = 2**32


class Rotation(NamedTuple):
    """The cosines and sines at some positions, `[B, N, 1, head_dim // 2]`."""

    cos: Array
    sin: Array

    def apply(self, heads: Array) -> Array:
        """Rotates `[B, N, heads, head_dim]`, pairing each half of a head with the other."""
        x, y = jnp.split(heads, 2, axis=-1)
        rotated = [x * self.cos - y * self.sin, y * self.cos + x * self.sin]
        return jnp.concatenate(rotated, axis=-1).astype(heads.dtype)


def frequencies(theta: float, head_dim: int) -> np.ndarray:
    """The unscaled frequencies, in radians a position, fastest first."""
    return theta ** -(np.arange(0, head_dim, 2) / head_dim)


def rotation(config: TransformerConfig, positions: Array) -> Rotation:
    """The rotation at `positions`, `[B, N]`."""
    assert config.rope_theta is not None
    speeds = frequencies(config.rope_theta, config.head_dim) * np.array(config.rope_scaling or 1)
    # Angles are integer fractions of a turn, so overflow drops whole turns exactly. A float32
    # product would be off by a twentieth of a radian after a million tokens.
    steps = np.round(speeds / (2 * np.pi) % 1 * _TURN).astype(np.uint32)
    phases = (positions.astype(jnp.uint32)[..., None, None] * steps).astype(jnp.int32)
    angles = phases.astype(jnp.float32) * (2 * np.pi / _TURN)
    return Rotation(*(config.rope_magnitude * f(angles) for f in (jnp.cos, jnp.sin)))
