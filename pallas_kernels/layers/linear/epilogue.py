"""What follows a product's sums, in the same launch: the bias, the activation and the residual."""

import jax.numpy as jnp
from jax import Array

from pallas_kernels import simt
from pallas_kernels.layers.matrix.rounding import ACTIVATIONS, sigmoid
from pallas_kernels.layers.matrix.rows import Columns, load_rows
from pallas_kernels.simt import Ref

Activation = str | tuple[float, float]
"""A key of `ACTIVATIONS`, or the limit and the sharpness of gpt-oss's clamped gate."""


def finish(
    sums: Array,
    columns: Columns,
    bias: Ref | None,
    activation: Activation | None,
    residual: Array | None,
    dtype: jnp.dtype,
) -> list[Array]:
    """A tile's outputs, and then what went into the activation.

    Args:
        sums: For these `columns`. If gated, it is twice as wide: the gates, and then the values.
    """
    parts = [sums[:, left : left + columns.size] for left in range(0, sums.shape[1], columns.size)]
    if bias is not None:
        for index in range(len(parts)):
            row = simt.full(sums.shape[:1], index, jnp.int32)
            parts[index] += load_rows(bias, row, columns).astype(jnp.float32)
    result = parts[0]
    if isinstance(activation, tuple):
        limit, sharpness = activation
        gate, value = jnp.minimum(result, limit), jnp.minimum(jnp.maximum(parts[1], -limit), limit)
        result = gate * sigmoid(sharpness * gate) * (value + 1)
    elif activation:
        result = ACTIVATIONS[activation](result)
        result = result * parts[1] if len(parts) == 2 else result
    if residual is not None:
        # Rounding first keeps the compiler from fusing the activation's product into this sum.
        result = result.astype(dtype).astype(jnp.float32) if activation else result
        result += residual.astype(jnp.float32)
    return [result, *parts]
