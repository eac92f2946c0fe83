"""A layer's products and norms."""

from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.types import Backend
from jaxspec.ops.parts import Normalisation, Projection
from jaxspec.ops.xla.linear import linear as linear_in_xla


def linear(
    inputs: Array,
    weight: Array,
    *,
    bias: Array | None = None,
    norm: Normalisation | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Array | None = None,
    dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Array:
    """`residual + activation(norm(inputs) @ weight.T + bias)`, in `dtype` or that of `inputs`."""
    projection = Projection(weight, bias, norm, activation, gated)
    dtype = inputs.dtype if dtype is None else dtype
    return linear_in_xla((inputs, residual), projection, dtype=dtype)


def normalise(inputs: Array, norm: Normalisation, *, backend: Backend = "auto") -> Array:
    """A norm that no product follows."""
    return norm.apply(inputs)
