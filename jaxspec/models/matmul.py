"""Matrix products that are exact to their dtype on every device, and fast for a few rows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Up to this many rows, a product on the CPU is bound by reading the weights.
_FEW_ROWS = 32


def contract(subscripts: str, left: Array, right: Array, dtype: object = jnp.float32) -> Array:
    """`einsum` into `dtype`. Accelerators would round float32 operands unless told not to."""
    precision = "highest" if right.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=precision,
        preferred_element_type=dtype,  # pyright: ignore[reportArgumentType]
    )


def project(
    inputs: Float[Array, "*rows I"], weight: Float[Array, "O I"], dtype: object
) -> Float[Array, "*rows O"]:
    """`inputs @ weight.T`, in `dtype`."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if jax.default_backend() != "cpu" or not 1 < len(rows) <= _FEW_ROWS:
        return contract("...i,oi->...o", inputs, weight, dtype)
    # XLA's CPU kernels repack the right operand on every call and stream the left, so the weights
    # go left, and the barrier stops XLA from swapping them back. The kernels work through the rows
    # in powers of two, reading the weights once for each.
    padding = (1 << (len(rows) - 1).bit_length()) - len(rows)
    columns = jnp.pad(rows, ((0, padding), (0, 0))).T.astype(weight.dtype)
    product = jax.lax.optimization_barrier(contract("oi,in->on", weight, columns, dtype))
    return product.T[: len(rows)].reshape(*inputs.shape[:-1], -1)
