"""A layer's products and norms."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.jax_utils.mesh import whole_rows
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.types import Backend, PyTree
from jaxspec.ops.layers.parts import Normalisation, Projection, Stream
from jaxspec.ops.layers.quantized import Weight
from jaxspec.ops.layers.rowwise import (
    Cuts,
    kernels,
    product_needs,
    run_rowwise,
    weight_cuts,
    weight_needs,
)
from jaxspec.ops.layers.xla import linear as xla

_BY_OUTPUTS = Cuts({"residual": "b*o"} | weight_cuts("o"), results="b*o")


def linear(
    inputs: Array,
    weight: Weight,
    *,
    bias: Array | None = None,
    adapter: tuple[Array, Array] | None = None,
    norm: Normalisation | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Array | None = None,
    dtype: DTypeLike | None = None,
    backend: Backend = "auto",
) -> Array:
    """`residual + activation(norm(inputs) @ weight.T + bias)`, in `dtype` or that of `inputs`."""
    stream = Stream(inputs, residual)
    projection = Projection(weight, bias, norm, activation, gated, adapter)
    if inputs.ndim == 1:
        stream = jax.tree.map(lambda row: row[None], stream)
    dtype = jnp.dtype(inputs.dtype if dtype is None else dtype)
    (outputs,) = _linear((stream, projection), dtype, backend, with_products=False)
    return outputs[0] if inputs.ndim == 1 else outputs


@functools.partial(jit, static_argnames="backend", inline=True)
def normalise(inputs: Array, norm: Normalisation, *, backend: Backend = "auto") -> Array:
    """A norm that no product follows."""
    if inputs.ndim == 1:
        return normalise(inputs[None], norm, backend=backend)[0]
    return run_rowwise(
        backend,
        lambda inputs, norm: kernels().normalise(inputs, norm),
        lambda inputs, norm: norm.apply(whole_rows(inputs)),
        (inputs, norm),
        needs=product_needs(inputs.dtype, inputs.shape[-1]) | {"at least one row": inputs.size > 0},
        cuts=Cuts({}, results="b"),
    )


@functools.partial(jit, static_argnames=("dtype", "backend", "with_products"), inline=True)
def _linear(
    operands: tuple[Stream, Projection], dtype: jnp.dtype, backend: Backend, *, with_products: bool
) -> list[Array]:
    """The outputs; then, `with_products`, what went into the activation."""
    (inputs, _), projection = operands
    weight = projection.weight

    def derivative(at: PyTree, along: PyTree) -> tuple[list[Array], list[Array]]:
        """Takes the products from the kernel, so that XLA need not compute them again."""

        def multiply(stream: Stream, projection: Projection) -> Array:
            return xla.multiply(stream.inputs, projection, dtype=dtype).astype(dtype)

        outputs, products = _linear(at, dtype, backend, with_products=True)
        _, moved = jax.jvp(multiply, at, along)
        finish = functools.partial(xla.finish, at[1], dtype=dtype)
        _, moved_outputs = jax.jvp(finish, (products, at[0].residual), (moved, along[0].residual))
        count = 1 + with_products
        return [outputs, products][:count], [moved_outputs, moved][:count]

    needs = product_needs(weight.dtype, weight.shape[1]) | {
        "at least one row and one output": inputs.size > 0 and weight.size > 0,
        "inputs of the weight's dtype": inputs.dtype == weight.dtype or not projection.norm,
        "outputs of 16 or 32 bits": dtype.itemsize in (2, 4),
    }
    return run_rowwise(
        backend,
        lambda stream, projection: kernels().linear(
            stream, projection, dtype=dtype, with_products=with_products
        ),
        functools.partial(xla.linear, dtype=dtype, with_products=with_products),
        operands,
        needs=needs | weight_needs(weight),
        cuts=_BY_OUTPUTS,
        derivative=derivative if projection.activation else None,
    )
