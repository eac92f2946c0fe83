"""Arithmetic and activations that round in one way, whatever kernel they are compiled into.

The compiler may or may not fuse a product into the sum that follows it, and that changes bits. So
wherever an inexact product meets a sum, the model's kernels call `fma`.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxlib.mlir.dialects import llvm

from pallas_kernels.floats import LOG2_E
from pallas_kernels.simt.inline import inline
from pallas_kernels.simt.layouts import laid_out
from pallas_kernels.simt.pointers import Register
from pallas_kernels.support import interpreting


def fma(left: Array, right: Array | float, addend: Array | float) -> Array:
    """`left * right + addend`, rounded once."""
    if interpreting.value:
        return left * right + addend
    return _instruction("fma.rn.f32 $0, $1, $2, $3;", left, right, addend)


def reciprocal(values: Array) -> Array:
    """Within one unit of the last place."""
    return 1 / values if interpreting.value else _instruction("rcp.approx.ftz.f32 $0, $1;", values)


def exp2(values: Array) -> Array:
    """Exactly 1 at 0, and 0 where it would be subnormal."""
    if interpreting.value:
        return jnp.exp2(values)
    return _instruction("ex2.approx.ftz.f32 $0, $1;", values)


def along(by_row: Array, like: Array) -> Array:
    """Spreads one value a row along the rows of `like`."""
    if by_row.shape == like.shape:
        return by_row
    return laid_out(lax.broadcast_in_dim(by_row, like.shape, (0,)))


def _instruction(code: str, first: Array, *others: Array | float) -> Array:
    constraints = ",".join(["=f", *"f" * (1 + len(others))])

    def emit(*operands: list[Register]) -> list[list[Register]]:
        count = len(operands[0])
        each = zip(*(elements * (count // len(elements)) for elements in operands), strict=True)
        return [[llvm.inline_asm(own[0].type, list(own), code, constraints) for own in each]]

    arrays = [first, *(jnp.asarray(other, jnp.float32) for other in others)]
    return inline(emit, None, arrays, [jax.ShapeDtypeStruct(first.shape, jnp.float32)])[0]


_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def sigmoid(x: Array) -> Array:
    return reciprocal(1 + exp2(x * -LOG2_E))


def _gelu(x: Array) -> Array:
    half = 0.5 * x
    return fma(lax.erf(x * math.sqrt(0.5)), half, half)


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: jnp.maximum(x, 0),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * sigmoid(x * fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE)),
}
