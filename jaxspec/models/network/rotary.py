"""Rotary position encoding that is as precise at the millionth token as at the first."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.models.caches.window import Window
from jaxspec.models.network.layer_config import AttentionConfig, DeltaNetConfig
from jaxspec.ops.backend import on_cpu
from jaxspec.ops.layers.parts import Rotation

_TURN = 2**32


def frequencies(theta: float, head_dim: int) -> np.ndarray:
    """The unscaled frequencies, in radians a position, fastest first."""
    return theta ** -(np.arange(0, head_dim, 2) / head_dim)


def rotation(config: AttentionConfig, positions: Array) -> Rotation:
    """The rotation at `positions`, `[B, N]`."""
    assert config.rope_theta is not None
    speeds = frequencies(config.rope_theta, config.head_dim) * np.array(config.rope_scaling or 1)
    # Angles are integer fractions of a turn, so overflow drops whole turns exactly. A float32
    # product would be off by a twentieth of a radian after a million tokens.
    steps = np.round(speeds / (2 * np.pi) % 1 * _TURN).astype(np.uint32)
    phases = (positions.astype(jnp.uint32)[..., None, None] * steps).astype(jnp.int32)
    # The compiler's cosine of a constant has other bits than the device's.
    angles = jax.lax.optimization_barrier(phases).astype(jnp.float32) * (2 * np.pi / _TURN)
    magnitude = np.where(speeds, config.rope_magnitude, 1).astype(np.float32)
    return Rotation(*(each * magnitude for each in _cosine_and_sine(angles)))


def _cosine_and_sine(angles: Array) -> tuple[Array, Array]:
    if not on_cpu():
        return jnp.cos(angles), jnp.sin(angles)
    # XLA takes sines for cheap, and would compute them again in each head, whatever the barriers.
    point = jnp.exp(jax.lax.complex(jnp.zeros_like(angles), angles))
    return point.real, point.imag


class Rotations:
    """The rotations at some positions, each computed once however many layers share it."""

    def __init__(self, positions: Array) -> None:
        self._positions = positions
        self._known: dict[tuple[AttentionConfig, int | None], Rotation] = {}

    def of(
        self, mixer: AttentionConfig | DeltaNetConfig, window: Window | None
    ) -> tuple[Rotation | None, Rotation | None]:
        """A layer's rotation, and that of its queries against sink tokens."""
        if isinstance(mixer, DeltaNetConfig) or mixer.rope_theta is None:
            return None, None
        # To the sinks, a query stands at its rank within the window, not at its position.
        for_sinks = self._up_to(mixer, window.size - 1) if window and window.sinks else None
        return self._up_to(mixer, None), for_sinks

    def _up_to(self, mixer: AttentionConfig, last: int | None) -> Rotation:
        key = replace(mixer, keys_from=None), last
        if key not in self._known:
            positions = self._positions if last is None else jnp.minimum(self._positions, last)
            self._known[key] = rotation(mixer, positions)
        return self._known[key]
