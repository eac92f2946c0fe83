"""A product and a norm for a user's own model, which keep a position's bits as ours do."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.checks import flag, positive
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.types import Backend, FloatArrayLike, FloatLike
from jaxspec.ops.backend import check_backend
from jaxspec.ops.layers import linear as operations
from jaxspec.ops.layers.parts import ACTIVATIONS, Normalisation


@standard_promotion
def linear(
    inputs: FloatArrayLike,
    weight: FloatArrayLike,
    *,
    bias: FloatArrayLike | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: FloatArrayLike | None = None,
    dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Array:
    """`residual + activation(inputs @ weight.T + bias)`, summed in float32. Differentiable.

    On the kernel, a row's bits do not depend on the other rows or on their number.

    Args:
        inputs: `[..., I]`. They are rounded to the weight's dtype.
        weight: `[O, I]`, as PyTorch stores it.
        bias: `[O]`.
        activation: `"silu"`, `"relu"`, `"gelu"` or `"gelu_tanh"`.
        gated: Whether the weight's rows alternate between gates, which alone are activated, and
            the values that they multiply. There are then `O / 2` outputs.
        residual: Shaped like the result.
        dtype: The result's; by default, that of `inputs`.
        backend: `"auto"`, `"xla"` or `"pallas"`. The kernel takes a 16-bit weight, with an `I`
            that 8 divides.
    """
    check_backend(backend)
    inputs, weight = _floats("inputs", inputs), _floats("weight", weight)
    if weight.ndim != 2 or weight.shape[1:] != inputs.shape[-1:]:
        raise ValueError(
            f"weight must have shape [outputs, inputs], for inputs of shape {inputs.shape}; "
            f"got {weight.shape}"
        )
    if activation not in (None, *ACTIVATIONS):
        raise ValueError(f"activation must be None or one of {[*ACTIVATIONS]}; got {activation!r}")
    if flag("gated", gated) and (activation is None or len(weight) % 2):
        raise ValueError(
            "gated needs an activation, and a weight with an even number of rows; "
            f"got {activation!r} and {len(weight)}"
        )
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type or None; got {jnp.dtype(dtype)}")
    shape = (*inputs.shape[:-1], len(weight) // (1 + gated))
    return operations.linear(
        inputs,
        weight,
        bias=None if bias is None else _floats("bias", bias, weight.shape[:1]),
        activation=activation,
        gated=bool(gated),
        residual=None if residual is None else _floats("residual", residual, shape),
        dtype=dtype,
        backend=backend,
    )


@standard_promotion
def rms_norm(
    inputs: FloatArrayLike,
    weight: FloatArrayLike,
    eps: FloatLike = 1e-6,
    *,
    backend: Backend = "auto",
) -> Array:
    """`inputs / sqrt(mean(inputs**2) + eps) * weight`, in float32, rounded once. Differentiable.

    On the kernel, a row's bits do not depend on the other rows or on their number.

    Args:
        inputs: `[..., I]`. The result has their shape and dtype.
        weight: `[I]`.
        eps: A number, not a traced value.
        backend: `"auto"`, `"xla"` or `"pallas"`. The kernel takes 16-bit inputs, with an `I` that 8
            divides.
    """
    check_backend(backend)
    inputs = _floats("inputs", inputs)
    norm = Normalisation(_floats("weight", weight, inputs.shape[-1:]), eps=positive("eps", eps))
    return operations.normalise(inputs, norm, backend=backend)


def _floats(name: str, value: FloatArrayLike, shape: tuple[int, ...] | None = None) -> Array:
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must hold floating-point numbers; got {array.dtype}")
    if shape is not None and array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got {array.shape}")
    if not array.ndim:
        raise ValueError(f"{name} must have at least one axis; got a scalar")
    return array
