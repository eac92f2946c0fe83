"""RMS and layer normalisation, with a warp to each row, alone or inside another kernel."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels import simt
from pallas_kernels.launch import Place, launch_in_layer
from pallas_kernels.layers.matrix.rounding import along, fma
from pallas_kernels.layers.matrix.rows import Columns, load_rows, store_rows
from pallas_kernels.simt import Ref
from pallas_kernels.simt.layouts import WARPS

_PART = 1024
_MOST_IN_REGISTERS = 4096

Parts = Callable[[Columns], Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FusedNorm:
    """`[1, size]` arrays, or inside a kernel their refs. With a bias, the mean is taken off."""

    weight: Ref
    bias: Ref | None
    eps: float = field(metadata={"static": True})
    offset: float = field(metadata={"static": True})

    def of(self, values: Parts, parts: Sequence[Columns]) -> Parts:
        """Normalises the rows that `parts` make up. The sums' order follows from `parts` alone."""
        inverse_size = 1 / self.weight.shape[1]

        def total(terms: Parts) -> Array:
            return functools.reduce(operator.add, (terms(part).sum(axis=1) for part in parts))

        sums = None if self.bias is None else total(values)

        def centred(part: Columns) -> Array:
            x = values(part)
            if sums is None:
                return x
            is_real = simt.iota(x.shape, 1) < part.size
            return jnp.where(is_real, fma(along(sums, x), -inverse_size, x), 0)

        def squares(part: Columns) -> Array:
            x = centred(part)
            return x * x if sums is None else fma(x, x, 0)  # A 16-bit float's square is exact.

        factor = lax.rsqrt(fma(total(squares), inverse_size, self.eps))

        def normalised(part: Columns) -> Array:
            x, weight = centred(part), _read(self.weight, part)
            x, weight = x * along(factor, x), weight + self.offset if self.offset else weight
            return x * weight if self.bias is None else fma(x, weight, _read(self.bias, part))

        return normalised

    def of_rows(self, source: Ref, rows: Array) -> list[tuple[Columns, Callable[[], Array]]]:
        """Each part of these rows of `source`, and the call that gives its normalised values."""
        size = source.shape[1]
        parts = [Columns(start, min(_PART, size - start), 256) for start in range(0, size, _PART)]

        def read(part: Columns) -> Array:
            return load_rows(source, rows, part).astype(jnp.float32)

        values = self.of(functools.cache(read) if size <= _MOST_IN_REGISTERS else read, parts)
        return [(part, functools.partial(values, part)) for part in parts]


def normalise(inputs: Array, norm: FusedNorm) -> Array:
    """The rows of `[M, size]`."""

    def body(place: Place, operands: tuple[Ref, FusedNorm], outputs: Ref) -> None:
        source, norm = operands
        rows = place.row * WARPS + simt.iota(WARPS)
        for part, values in norm.of_rows(source, rows):
            store_rows(outputs, rows, part, values())

    shape = jax.ShapeDtypeStruct(inputs.shape, inputs.dtype)
    return launch_in_layer(body, (inputs, norm), shape, name="norm", rows=-(-len(inputs) // WARPS))


def _read(vector: Ref, part: Columns) -> Array:
    return load_rows(vector, simt.full((WARPS,), 0, jnp.int32), part).astype(jnp.float32)
