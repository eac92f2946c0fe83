"""Float32 comparisons and roundings that use no predicate register.

A thread has only seven of those, so a tile's worth of `jnp.where` runs one element after another.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxlib.mlir.dialects import llvm

from pallas_kernels.simt.inline import inline
from pallas_kernels.simt.pointers import Register
from pallas_kernels.support import interpreting


def greater(left: ArrayLike, right: ArrayLike) -> Array:
    """The comparison as 1.0 or 0.0."""
    return _apply("set.gt.f32.f32", jnp.greater, left, right)


def equal(left: ArrayLike, right: ArrayLike) -> Array:
    """The comparison as 1.0 or 0.0."""
    return _apply("set.eq.f32.f32", jnp.equal, left, right)


def fmin(left: ArrayLike, right: ArrayLike) -> Array:
    """The minimum, which ignores a NaN."""
    return _apply("min.f32", jnp.fmin, left, right)


def add_down(small: Array, large: Array) -> Array:
    """The sum, rounded down. Unless `large` is 0, the sum must have its exponent to be exact."""

    def twin(small: Array, large: Array) -> Array:
        nearest = small + large
        return jnp.where(nearest - large > small, jnp.nextafter(nearest, -jnp.inf), nearest)

    return _apply("add.rm.f32", twin, small, large)


def max_or_nan(values: Array) -> Array:
    """Along the last axis. A GPU's maximum keeps a NaN, but the interpreter's may drop it."""
    most = jnp.max(values, axis=-1)
    return jnp.where(jnp.isnan(values).any(axis=-1), jnp.nan, most) if interpreting.value else most


def _apply(instruction: str, twin: Callable[[Array, Array], Array], *operands: ArrayLike) -> Array:
    arrays = jnp.broadcast_arrays(*(jnp.asarray(x, jnp.float32) for x in operands))
    if interpreting.value:
        return twin(*arrays).astype(jnp.float32)

    def emit(left: list[Register], right: list[Register]) -> list[list[Register]]:
        code, pairs = f"{instruction} $0, $1, $2;", zip(left, right, strict=True)
        return [[llvm.inline_asm(a.type, [a, b], code, "=f,f,f") for a, b in pairs]]

    return inline(emit, None, arrays, [jax.ShapeDtypeStruct(arrays[0].shape, jnp.float32)])[0]
