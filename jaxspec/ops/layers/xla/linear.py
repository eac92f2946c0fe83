"""Matrix products that are exact to their dtype on every device, and fast for a few rows."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxspec.core.jax_utils.mesh import compiler_devices, whole_rows
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.types import PyTree
from jaxspec.ops.backend import on_cpu
from jaxspec.ops.layers.parts import Projection, Stream
from jaxspec.ops.layers.quantized import Quantized, Weight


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


# Up to this many rows, the way a CPU reads the weights decides a product's speed.
_FEW_ROWS = 64
_VECTOR = 8
_LARGE_WEIGHT, _OUTPUTS_AT_ONCE = 2**18, 64


def linear(
    stream: Stream,
    projection: Projection,
    *,
    dtype: DTypeLike,
    with_products: bool,
) -> list[Array]:
    """The outputs; then, `with_products`, what went into the activation."""
    products = multiply(stream.inputs, projection, dtype=dtype)
    outputs = finish(projection, products, stream.residual, dtype=dtype)
    return [outputs, products.astype(dtype)] if with_products else [outputs]


def multiply(inputs: Array, projection: Projection, *, dtype: DTypeLike) -> Array:
    inputs = whole_rows(inputs)  # Otherwise XLA splits the sums on a mesh, and moves weights.
    if projection.norm is not None:
        inputs = projection.norm.apply(inputs)
    weight = projection.weight
    if isinstance(weight, Quantized):
        products = _project_quantized(inputs, weight, dtype)
    else:
        products = _project(inputs, weight, dtype)
    if projection.adapter is not None:
        a, b = projection.adapter
        # In 16 bits, a small change would vanish when it is added to a large product.
        products = products.astype(jnp.float32) + _project(_project(inputs, a, a.dtype), b, dtype)
    return products if projection.bias is None else products + projection.bias


def finish(
    projection: Projection, products: Array, residual: Array | None, *, dtype: DTypeLike
) -> Array:
    outputs = projection.activate(products)
    return (outputs if residual is None else residual + outputs).astype(dtype)


@standard_promotion
def _widen_and_project(inputs: Array, weight: Quantized, dtype: DTypeLike) -> Array:
    def run(weight: Quantized, operands: DTypeLike) -> Array:
        rows = inputs.astype(weight.dtype)
        if weight.group is not None:
            return _project(rows, weight.widen().astype(operands), dtype)
        sums = _project(rows, weight.values.astype(operands), jnp.float32)
        return (sums * weight.scales[:, 0]).astype(dtype)

    def run_block(block: Quantized) -> Array:
        return run(replace(block, values=block.values.view(weight.values.dtype)), jnp.float32)

    size = math.gcd(len(weight), _OUTPUTS_AT_ONCE)
    if weight.size < _LARGE_WEIGHT or size < _VECTOR or not _is_few_on_cpu(inputs, weight):
        return run(weight, weight.dtype)
    # A CPU then keeps the widened numbers in its cache. It slices bytes faster than it does FP8.
    as_bytes = replace(weight, values=weight.values.view(jnp.uint8), source=None)
    blocks = jax.tree.map(lambda part: part.reshape(-1, size, part.shape[-1]), as_bytes)
    return jax.lax.collapse(jnp.moveaxis(jax.lax.map(run_block, blocks), 0, -2), -2)


_project_quantized = jax.custom_jvp(_widen_and_project, nondiff_argnums=(2,))


@_project_quantized.defjvp
@standard_promotion
def _(dtype: DTypeLike, at: PyTree, along: PyTree) -> tuple[Array, Array]:
    """The derivatives are the widened weight's: a scaled cotangent would underflow in float16."""
    _, moved = jax.jvp(lambda inputs, weight: _project(inputs, weight.widen(), dtype), at, along)
    return _project_quantized(*at, dtype), moved


def _project(
    inputs: Float[Array, "*rows I"], weight: Float[Array, "O I"], dtype: DTypeLike
) -> Float[Array, "*rows O"]:
    """`inputs @ weight.T`, in `dtype`."""
    if not _is_few_on_cpu(inputs, weight):
        return contract("...i,oi->...o", inputs, weight, dtype)
    rows = inputs.reshape(-1, inputs.shape[-1]).astype(weight.dtype)
    product = _float32_on_cpu if weight.dtype == jnp.float32 else _narrow_on_cpu
    return product(rows, weight)[: len(rows)].reshape(*inputs.shape[:-1], len(weight)).astype(dtype)


def _is_few_on_cpu(inputs: Array, weight: Weight) -> bool:
    """Never on a mesh, where padding the rows would move the results between devices."""
    return on_cpu() and math.prod(inputs.shape[:-1]) <= _FEW_ROWS and compiler_devices(weight) == 1


def _float32_on_cpu(rows: Array, weight: Array) -> Array:
    if len(rows) == 1:
        return contract("ni,oi->no", rows, weight)
    # XLA's kernels repack the right operand on every call and stream the left, so the weights go
    # left, and the barrier stops XLA from swapping them back. A ragged last vector is slow.
    padding = -len(rows) % _VECTOR if 2 * len(rows) > _VECTOR else 0
    columns = jnp.pad(rows, ((0, padding), (0, 0))).T
    return jax.lax.optimization_barrier(contract("oi,in->on", weight, columns)).T


def _narrow_on_cpu(rows: Array, weight: Array) -> Array:
    # For a single row, XLA would first widen the whole matrix to float32, at ten times the cost.
    rows = jax.lax.optimization_barrier(jnp.pad(rows, ((0, max(0, 2 - len(rows))), (0, 0))))
    return jax.lax.optimization_barrier(contract("ni,oi->no", rows, weight))
