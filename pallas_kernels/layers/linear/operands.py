"""What a product's kernels take: arrays, or inside a kernel their refs."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
from jax import Array

from pallas_kernels import simt
from pallas_kernels.layers.matrix.narrow import bits_of
from pallas_kernels.layers.matrix.panels import LINE
from pallas_kernels.layers.matrix.rows import Columns, load_rows
from pallas_kernels.layers.norm import FusedNorm
from pallas_kernels.simt import Ref

T = TypeVar("T")


class Adapter(NamedTuple):
    """Adds `reduced @ b.T` to the sums, where `reduced` is `inputs @ a.T` rounded to 16 bits.

    Those terms follow the weight's in the same sum, 64 at a time. Either the kernel is given
    `a`, or a launch before it has made `reduced`. The bits are the same.
    """

    a: Ref | None  # `[rank, K]`
    b: Ref  # `[N, rank]`
    reduced: Ref | None = None  # A row for each row of the results.

    @property
    def rank(self) -> int:
        return self.b.shape[-1]

    @property
    def steps(self) -> int:
        return -(-self.rank // LINE)

    def terms(self, source: Ref, rows: Array, step: int) -> Array:
        """One step's columns of `b` or of `reduced`, as a left operand."""
        return load_rows(
            source, rows, Columns(step * LINE, min(self.rank - step * LINE, LINE), LINE)
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scales:
    """Those of a narrow weight.

    Attributes:
        values: `[N, groups]`, in float32, or as uint8 exponents plus 127.
        group: So many terms share a scale, and are rounded to 16 bits with it. If None, each row
            has one scale, which multiplies its sum.
    """

    values: Ref
    group: int | None = field(metadata={"static": True})

    def read(self, rows: Array, groups: Array | int) -> Array:
        """With 0 for what is out of range."""
        height, count = self.values.shape
        exists = (rows >= 0) & (rows < height) & (groups < count)
        return simt.gather(self.values, rows * count + groups, exists)


class LinearOperands(NamedTuple):
    inputs: Ref  # `[M, K]`
    weight: Ref  # `[N, K]`. If gated, its rows alternate between gates and values.
    norm: FusedNorm | None = None
    bias: Ref | None = None  # `[1, N]`, or if gated `[2, N / 2]`.
    residual: Ref | None = None
    scales: Scales | None = None  # If the weight is narrow: int8, FP8, or pairs of 4 bits in uint8.
    adapter: Adapter | None = None

    @property
    def bits(self) -> int:
        return bits_of(self.weight.dtype)

    @property
    def rank(self) -> int:
        return self.adapter.rank if self.adapter else 0

    def of_expert(self, expert: Array) -> "LinearOperands":
        """For refs of weights that have the experts first."""

        def own(refs: T) -> T:
            return jax.tree.map(lambda ref: ref.at[expert], refs)

        adapter = self.adapter and Adapter(*own(self.adapter[:2]), self.adapter.reduced)
        weight, bias, scales = own((self.weight, self.bias, self.scales))
        return self._replace(weight=weight, bias=bias, scales=scales, adapter=adapter)
