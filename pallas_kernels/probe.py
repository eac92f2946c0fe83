"""Lowers a few small kernels, to learn whether this JAX has the private names that they use."""

import jax
import jax.numpy as jnp

from pallas_kernels import simt
from pallas_kernels.launch import Place, launch
from pallas_kernels.layers.attention.block import Scoring
from pallas_kernels.layers.attention.heads import HeadShape, Projected
from pallas_kernels.layers.attention.kernel import attend
from pallas_kernels.layers.attention.tiles import AttentionOperands
from pallas_kernels.layers.linear.kernel import linear
from pallas_kernels.layers.linear.operands import LinearOperands, Scales


def lower_kernels() -> None:
    """Raises whatever tracing or lowering them for CUDA raises."""

    def scan(place: Place, source: simt.Ref, sums: simt.Ref) -> None:
        ids = simt.iota(simt.THREADS)
        simt.scatter(sums, ids, simt.cumsum(simt.gather(source, ids))[0])
        simt.sync()

    def run(matrix: jax.Array) -> list[jax.Array]:
        row = matrix[0].astype(jnp.float32)
        results = [
            launch(scan, row, jax.ShapeDtypeStruct(row.shape, row.dtype), name="probe", rows=1)
        ]
        narrow = LinearOperands(
            matrix[:8], matrix[: len(row)].astype(jnp.int8), scales=Scales(row[:, None], None)
        )
        for factors in (LinearOperands(matrix, matrix), narrow):
            results += linear(factors, dtype=matrix.dtype)
        projected, lengths = Projected(matrix[None, :3], None, None, None), jnp.zeros(1, int)
        operands = AttentionOperands(projected, None, None, lengths, None, None)
        shape, mask = HeadShape(1, 1, 1, simt.THREADS), jnp.ones((1, 1, 1), bool)
        results += attend(operands, mask, mask[0, 0], shape, Scoring(1.0, None, None))
        return results

    matrix = jax.ShapeDtypeStruct((512, simt.THREADS), jnp.bfloat16)
    jax.jit(run).trace(matrix).lower(lowering_platforms=("cuda",))
