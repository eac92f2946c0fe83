"""Rotary position encoding that is as precise at the millionth token as at the first."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.models.network.config import TransformerConfig
from jaxspec.ops.parts import Rotation

_TURN = 2**32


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
    # The compiler's cosine of a constant has other bits than the device's.
    positions = jax.lax.optimization_barrier(positions)
    phases = (positions.astype(jnp.uint32)[..., None, None] * steps).astype(jnp.int32)
    angles = phases.astype(jnp.float32) * (2 * np.pi / _TURN)
    return Rotation(*(config.rope_magnitude * f(angles) for f in (jnp.cos, jnp.sin)))
