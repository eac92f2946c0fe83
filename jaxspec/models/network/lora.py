"""The low-rank adapters (LoRA) that a projection can hold beside its weight."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxspec.core.jax_utils.gradients import read_ahead
from jaxspec.core.types import AnyArray
from jaxspec.models.network.quantized import ModelWeight

RowLayout: TypeAlias = tuple[tuple[str, int], ...]
"""The projections that are fused in one weight: each one's name, and its run of rows.

The pattern repeats to the end of the weight. `(("gate_proj", 1), ("up_proj", 1))` alternates.
"""

_RANK_MULTIPLE = 8  # The kernel of a product takes only widths that this divides.


class Factors(nnx.Module):
    """Adds `scale * b @ a` to a weight. For experts, both factors have a leading axis of them."""

    def __init__(self, a: AnyArray, b: AnyArray, scale: float) -> None:
        self.a: nnx.LoRAParam = nnx.LoRAParam(a)
        self.b: nnx.LoRAParam = nnx.LoRAParam(b)
        self.scale = scale


class LoRA(nnx.Module):
    """The adapters of one weight. As in PEFT, each projection fused in it has factors of its own.

    Attributes:
        parts: The factors, by names in `layout`. A projection that is not among them is unadapted.
        joined: Within a loop, the `matrices` that were made before it.
    """

    joined: tuple[Array, Array] | None = None

    def __init__(self, parts: Mapping[str, Factors], layout: RowLayout) -> None:
        self.parts, self.layout = nnx.Dict(parts), layout

    def rows(self, name: str) -> np.ndarray:
        """Which of the weight's rows belong to the part `name`."""
        names, sizes = zip(*self.layout, strict=True)
        groups = self.parts[name].b.shape[-2] // dict(self.layout)[name]
        return np.tile(np.repeat(names, sizes) == name, groups)

    def matrices(
        self, dtype: DTypeLike = jnp.float32
    ) -> tuple[Float[Array, "*E R I"], Float[Array, "*E O R"]]:
        """One `a` and one `b` for all parts, so that the adapted weight is `weight + b @ a`."""
        if self.joined and self.joined[0].dtype == dtype:
            return self.joined
        a = [self.parts[name].a[...] for name in self.parts]
        b = [self._spread(name, dtype) for name in self.parts]
        if padding := -sum(each.shape[-2] for each in a) % _RANK_MULTIPLE:
            a.append(jnp.zeros((*a[0].shape[:-2], padding, a[0].shape[-1]), a[0].dtype))
            b.append(jnp.zeros((*b[0].shape[:-1], padding), b[0].dtype))
        return jnp.concatenate(a, axis=-2, dtype=dtype), jnp.concatenate(b, axis=-1, dtype=dtype)

    def _spread(self, name: str, dtype: DTypeLike) -> Array:
        """A part's scaled `b`, with zeros in the rows of the other projections.

        It is rounded before it is scaled, so that factors cast to `dtype` give the same bits.
        """
        factors, (names, sizes) = self.parts[name], zip(*self.layout, strict=True)
        index, (*experts, _, rank) = names.index(name), factors.b.shape
        groups = factors.b[...].reshape(*experts, -1, sizes[index], rank)
        if factors.scale != 1:
            rounded = jax.lax.optimization_barrier(groups.astype(dtype))
            groups = factors.scale * rounded.astype(jnp.float32)
        others = sum(sizes[:index]), sum(sizes[index + 1 :])
        padded = jnp.pad(groups, [(0, 0)] * (groups.ndim - 2) + [others, (0, 0)])
        return padded.reshape(*experts, -1, rank)


class Adaptable(nnx.Module):
    """A projection that may have adapters. Its `weight` is `[..., outputs, inputs]`."""

    weight: ModelWeight
    lora: LoRA | None = None

    def adapter(self) -> tuple[Array, Array] | None:
        """The factors as a product takes them."""
        return self.lora.matrices(self.weight.dtype) if self.lora else None

    def for_many_rounds(self) -> "Adaptable":
        """This projection, with its weight rounded and its factors joined ahead of a loop."""
        projection = read_ahead(self)
        if lora := projection.lora:
            lora.joined = nnx.data(self.adapter())
        return projection


def projections_of(model: nnx.Module) -> dict[str, Adaptable]:
    """The projections in `model`, by names such as `layers.0.attention.qkv`."""
    found = ((path, part) for path, part in nnx.iter_modules(model) if isinstance(part, Adaptable))
    return {".".join(map(str, path)): part for path, part in found}


def adapters_of(model: nnx.Module) -> dict[str, LoRA]:
    """The adapters in `model`, by the names of their projections."""
    return {name: part.lora for name, part in projections_of(model).items() if part.lora}


def refuse_flax_lora(layer: nnx.Module) -> None:
    """Raises if `layer` holds an `nnx.LoRA`, which would miss the fused norm and activation."""
    for path, part in nnx.iter_modules(layer):
        if isinstance(part, nnx.LoRA):
            raise TypeError(
                f"a layer's {'.'.join(map(str, path))} must not be an nnx.LoRA, as norms and "
                "activations are fused into the projections; use jaxspec.add_lora"
            )
