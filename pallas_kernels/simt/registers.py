"""Moves that cost nothing, because no element leaves its thread."""

from collections.abc import Sequence
from itertools import accumulate

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.simt.inline import inline
from pallas_kernels.simt.layouts import THREADS
from pallas_kernels.simt.pointers import Register
from pallas_kernels.support import interpreting


def regroup(vectors: Sequence[Array], sizes: Sequence[int]) -> list[Array]:
    """Joins vectors end to end, and cuts vectors of `sizes` from the start."""
    spans = [(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    if interpreting.value:
        return [jnp.concatenate(vectors)[start:end] for start, end in spans]

    def emit(*parts: list[Register]) -> list[list[Register]]:
        joined = [element for part in parts for element in part]
        return [joined[start // THREADS : end // THREADS] for start, end in spans]

    results = [jax.ShapeDtypeStruct((size,), vectors[0].dtype) for size in sizes]
    return list(inline(emit, None, vectors, results))


def thread_sums(values: Array) -> Array:
    """What each thread's elements of a vector add up to."""
    parts = regroup([values], [THREADS] * (values.size // THREADS))
    return sum(parts[1:], parts[0])
