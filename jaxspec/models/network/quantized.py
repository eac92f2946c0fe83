"""What a model holds in place of an `nnx.Param` for a quantised weight.

As with a `Param`, `weight[...]` gives the operand of a product.
"""

from dataclasses import replace
from types import EllipsisType
from typing import NoReturn, TypeAlias, TypeVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from jaxspec.core.types import PyTree
from jaxspec.ops.layers.quantized import Quantized, to_int8

T = TypeVar("T")


class QuantizedWeight(nnx.Module):
    """A weight in 8 or 4 bits, as in `Quantized`. It has no gradient.

    Its parts are `Param`s all the same: a gradient for all `Param`s must fail, and not skip them.
    """

    def __init__(self, weight: Quantized) -> None:
        self.values: nnx.Param = nnx.Param(weight.values)
        self.scales: nnx.Param = nnx.Param(weight.scales)
        self.shape, self.dtype, self.group = weight.shape, weight.dtype, weight.group

    def __getitem__(self, _: EllipsisType) -> Quantized:
        values, scales = _frozen(self.values[...], self.scales[...])
        if values.dtype.itemsize > 1:
            raise TypeError(
                f"quantised weights must not be cast; got {values.dtype}. Choose the dtype before "
                "quantize, or in load_model"
            )
        return Quantized(values, scales, self.dtype, self.group)

    def read_ahead(self) -> Quantized:
        return self[...]


class RoundedWeight(nnx.Module):
    """A weight that is rounded to int8 as it is read, and takes the gradient straight through.

    It keeps no rounded copy, which an optimizer's update would leave stale.
    """

    def __init__(self, source: nnx.Param) -> None:
        self.source = source

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    def __getitem__(self, _: EllipsisType) -> Quantized:
        source = self.source[...]
        return replace(to_int8(jax.lax.stop_gradient(source)), source=source)

    def read_ahead(self) -> Quantized:
        """This weight, rounded once for all the steps of a loop."""
        return self[...]

    for_many_rounds = read_ahead


ModelWeight: TypeAlias = nnx.Param | QuantizedWeight | RoundedWeight


def is_quantized(node: object) -> bool:
    """Whether `node` is one of this file's weights."""
    return isinstance(node, QuantizedWeight | RoundedWeight)


def holding_quantized(model: T) -> T:
    """`model`, with a `QuantizedWeight` in place of each `Param` that was given a `Quantized`."""

    def held(node: PyTree) -> PyTree:
        value = node.get_raw_value()
        return QuantizedWeight(value) if isinstance(value, Quantized) else node

    return jax.tree.map(held, model, is_leaf=lambda node: isinstance(node, nnx.Param))


@jax.custom_jvp
def _frozen(values: Array, scales: Array) -> tuple[Array, Array]:
    return values, scales


@_frozen.defjvp
def _(at: PyTree, along: PyTree) -> NoReturn:
    raise TypeError(
        "quantised weights have no gradient. Use quantize(model, trainable=True), or "
        "load_model(name, widen=True), or differentiate only the adapters (nnx.LoRAParam)"
    )
