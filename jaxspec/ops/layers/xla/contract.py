"""A product that is exact to its dtype on every device."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array


def contract(subscripts: str, left: Array, right: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """`einsum` into `dtype`. Accelerators would round float32 operands unless told not to."""
    precision = "highest" if right.dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts,
        left.astype(right.dtype),
        right,
        precision=precision,
        preferred_element_type=dtype,
    )
