"""Launches a kernel with a cluster of blocks for each row."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.simt import CHUNK, TILE, Ref, scatter
from pallas_kernels.support import HOPPER, interpreting, target

T = TypeVar("T")

_LARGEST_CLUSTER = 8
_REDUCTION_BYTES = 2048
_PAIRS_PER_MULTIPROCESSOR = 0.73  # Pairs of blocks pack well enough to share some of them.


class Place(NamedTuple):
    """Where a block stands: which of the rows it works on, and its rank among that row's blocks."""

    row: Array
    rows: int
    rank: Array
    blocks: int
    warpgroup: Array | None = None  # If a block has several.

    def read(self, ref: Ref, *index: int) -> Array:
        return read_run(ref, self.row, self.rows, *index)

    def alone(self) -> "Place":
        """For work that this block does without the rest of its cluster."""
        return self._replace(rank=jnp.int32(0), blocks=1)

    def with_shared(self, body: Callable[..., T], *buffers: object) -> T:
        """Calls `body` with shared memory, which all of the block's warpgroups share."""
        axes = () if self.warpgroup is None else "warpgroup"
        return pl.run_scoped(body, *buffers, collective_axes=axes)

    def write(self, refs: Sequence[Ref], values: Sequence[Array | None]) -> None:
        """Stores this row's results, from the first of its blocks. Spare refs are left alone."""
        for ref, value in zip(refs, values, strict=False):
            assert value is not None
            scatter(ref, self.row, value, self.rank == 0)


def read_run(ref: Ref, row: Array, rows: int, *index: int) -> Array:
    """A row's entry of an operand whose entries each serve an equal run of rows."""
    return ref[lax.div(row, jnp.int32(rows // ref.shape[0])), *index]


def divide(values: Array, divisor: Array | int) -> tuple[Array, Array]:
    """`divmod` for values from 0 up, which spares its care for signs."""
    quotient = lax.div(values, jnp.full_like(values, divisor))
    return quotient, values - quotient * divisor


def count_tiles(vocab_size: int) -> int:
    return -(-vocab_size // (TILE * CHUNK))


def cluster_size(rows: int, vocab_size: int) -> int:
    """Spreads few rows over the whole GPU. No result depends on this number."""
    gpu = target()
    if interpreting.value or not gpu.clusters:
        return 1
    # Clusters that fill each multiprocessor twice do not all start at once.
    pairs_fit = rows <= _PAIRS_PER_MULTIPROCESSOR * gpu.multiprocessors
    room = max(gpu.multiprocessors // rows, 2 if pairs_fit else 1)
    most = min(_LARGEST_CLUSTER, room, count_tiles(vocab_size))
    return 1 << (most.bit_length() - 1)


def launch(
    body: Callable[[Place, Any, Any], None],
    inputs: Any,
    outputs: Any,
    *,
    name: str,
    rows: int,
    blocks: int = 1,
    warpgroups: int = 1,
    reduction_bytes: int = _REDUCTION_BYTES,
) -> Any:
    """Runs `body(place, input_refs, output_refs)`. Both are pytrees, the second of shapes.

    Args:
        reduction_bytes: The shared memory that Mosaic adds, for reductions across warps.
    """
    operands, input_tree = jax.tree.flatten(inputs)
    shapes, output_tree = jax.tree.flatten(outputs)

    def kernel(*refs: Ref) -> None:
        rank = lax.axis_index("block") if blocks > 1 else jnp.int32(0)
        warpgroup = lax.axis_index("warpgroup") if warpgroups > 1 else None
        place = Place(lax.axis_index("row"), rows, rank, blocks, warpgroup)
        input_refs, output_refs = refs[: len(operands)], refs[len(operands) :]
        body(place, input_tree.unflatten(input_refs), output_tree.unflatten(output_refs))

    call = plgpu.kernel(
        kernel,
        out_type=shapes,
        grid=(rows,),
        grid_names=("row",),
        cluster=(blocks,) if blocks > 1 else (),
        cluster_names=("block",) if blocks > 1 else (),
        num_threads=warpgroups if warpgroups > 1 else None,
        thread_name="warpgroup" if warpgroups > 1 else None,
        kernel_name=f"jaxspec_{name}",
        # Every layout here is explicit, so lane semantics spare the time of inferring them.
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=reduction_bytes,
        ),
        interpret=plgpu.InterpretGPUParams() if interpreting.value else None,
    )
    with default_modes():
        return output_tree.unflatten(call(*operands))


def launch_in_layer(
    body: Callable[[Place, Any, Any], None], inputs: Any, outputs: Any, *, name: str, **sizes: int
) -> Any:
    """`launch` for the kernels of a layer, which run one after another.

    From Hopper on, the blocks start while the kernel before ends, and wait for it before they touch
    memory: a programmatic dependent launch. They take only the shared memory that `body` allocates.
    """

    def in_turn(place: Place, input_refs: Ref, output_refs: Ref) -> None:
        if target().capability >= HOPPER and not interpreting.value:
            plgpu.griddepcontrol_launch_dependents()
            plgpu.griddepcontrol_wait()
        body(place, input_refs, output_refs)

    return launch(in_turn, inputs, outputs, name=name, reduction_bytes=0, **sizes)


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """For tracing a kernel, whose indices have 32 bits and whose loops cannot run in Python."""
    with jax.enable_x64(False), jax.disable_jit(False):
        yield
