"""Loads and stores at a different address in each thread.

Indices are into the flattened ref. None of these waits for other threads: `sync` does.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.typing import ArrayLike
from jaxlib.mlir.dialects import arith

from pallas_kernels.simt.inline import inline, ptx
from pallas_kernels.simt.pointers import Pointer, Ref, Register, integer
from pallas_kernels.support import interpreting

T = TypeVar("T")

_REGISTER_CLASS = {16: "h", 32: "r", 64: "l"}
_CLUSTER_BARRIER = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;"
# The barrier above also fences global memory, which takes a microsecond. This one needs PTX 8.6.
_LIGHT_CLUSTER_BARRIER = """
    fence.acq_rel.cta;
    fence.release.sync_restrict::shared::cta.cluster;
    barrier.cluster.arrive.relaxed.aligned;
    barrier.cluster.wait.aligned;
"""


def gather(
    ref: Ref,
    index: Array,
    where: ArrayLike = True,
    fill: ArrayLike = 0,
    block: ArrayLike | None = None,
) -> Array:
    """`ref[index]`, or `fill`. With `block`, from that block of the cluster."""
    where, fill = _like(index, where), _like(index, jnp.asarray(fill, ref.dtype))
    if interpreting.value:
        # Out of bounds gives NaN or a huge integer, which a test will notice.
        return jnp.where(where, jnp.take(ref[...].reshape(-1), index), fill)
    size = 8 * ref.dtype.itemsize
    bits = max(size, 16)  # No register is as small as a byte.
    fill, dtype = (fill.astype(jnp.uint16), jnp.uint16) if size == 8 else (fill, ref.dtype)

    def load(
        pointer: Pointer, index: Register, where: Register, fill: Register, *peer: Register
    ) -> Register:
        source, space = pointer.address(index), pointer.space
        if peer:
            code = "mapa.shared::cluster.u32 $0, $1, $2;"
            source, space = ptx(code, "=r,r,r", source, *peer, out=source.type), "shared::cluster"
        code = f"mov.b{bits} $0, $3; @$1 ld.{space}.b{size} $0, [$2];"
        value, fill = _REGISTER_CLASS[bits], _as_bits(fill, bits)
        constraints = f"=&{value},b,{_REGISTER_CLASS[source.type.width]},{value}"
        return ptx(code, constraints, where, source, fill, out=integer(bits))

    def emit(pointer: Pointer, *arrays: list[Register]) -> list[list[Register]]:
        return [[load(pointer, *elements) for elements in zip(*arrays, strict=True)]]

    arrays = [index, where, fill] + ([] if block is None else [_like(index, block)])
    return inline(emit, ref, arrays, [jax.ShapeDtypeStruct(index.shape, dtype)])[0].astype(
        ref.dtype
    )


def scatter(
    ref: Ref, index: Array, values: ArrayLike, where: ArrayLike = True, *, add: bool = False
) -> None:
    """`ref[index] = values`; or, for integers, an atomic `+=`."""
    where, values = _like(index, where), _like(index, jnp.asarray(values, ref.dtype))
    if interpreting.value:
        flat = ref[...].reshape(-1)
        slots = flat.at[jnp.where(where, index, flat.size)]
        ref[...] = (slots.add if add else slots.set)(values, mode="drop").reshape(ref.shape)
        return
    size = ref.dtype.itemsize
    bits = 16 if size == 2 else 32  # A byte is stored from a whole register.

    def emit(pointer: Pointer, *arrays: list[Register]) -> None:
        operation = f"red.{pointer.space}.add.s32" if add else f"st.{pointer.space}.b{8 * size}"
        for index, value, where in zip(*arrays, strict=True):
            target = pointer.address(index)
            constraints = f"b,{_REGISTER_CLASS[target.type.width]},{_REGISTER_CLASS[bits]}"
            ptx(f"@$0 {operation} [$1], $2;", constraints, where, target, _as_bits(value, bits))

    inline(
        emit, ref, [index, values.astype(jnp.int32) if size == 1 else values, where], writes=True
    )


def fetch_and_increment(ref: Ref, index: Array, where: Array) -> Array:
    """An atomic `ref[index] += 1` on int32. Gives the values before it, or 0 without `where`."""
    if interpreting.value:
        before = gather(ref, index, where)
        scatter(ref, index, 1, where, add=True)
        earlier = jnp.tril((index[:, None] == index) & where, -1).sum(axis=1, dtype=jnp.int32)
        return jnp.where(where, before + earlier, 0)

    def increment(pointer: Pointer, index: Register, where: Register) -> Register:
        target = pointer.address(index)
        code = f"mov.b32 $0, 0; @$1 atom.{pointer.space}.add.s32 $0, [$2], 1;"
        constraints = f"=&r,b,{_REGISTER_CLASS[target.type.width]}"
        return ptx(code, constraints, where, target, out=integer(32))

    def emit(pointer: Pointer, *arrays: list[Register]) -> list[list[Register]]:
        return [[increment(pointer, *elements) for elements in zip(*arrays, strict=True)]]

    result = jax.ShapeDtypeStruct(index.shape, jnp.int32)
    return inline(emit, ref, [index, where], [result], writes=True)[0]


def sync(blocks: int = 1, *, remote: bool = False) -> None:
    """Waits for all threads of a cluster of `blocks`, whose shared stores are then visible.

    Stores into another block's memory count only with `remote`.
    """
    if interpreting.value:
        return

    def emit() -> None:
        if blocks == 1:
            mgpu.warpgroup_barrier()
        else:
            is_light = ptx_version() >= 86 and not remote
            ptx(_LIGHT_CLUSTER_BARRIER if is_light else _CLUSTER_BARRIER, "")

    inline(emit, None, [])


def with_shared(body: Callable[..., T], *buffers: object) -> T:
    """Calls `body` with shared memory, which is free for other uses once all threads are done."""

    def run(*refs: Ref) -> T:
        result = body(*refs)
        sync()
        return result

    return pl.run_scoped(run, *buffers)


@functools.cache
def ptx_version() -> int:
    """The newest PTX that the assembler takes, such as 85 for CUDA 12.6; 0 if that is unknown."""
    try:
        from jax._src.lib import mosaic_gpu  # JAX has no public way to ask.

        return mosaic_gpu._mosaic_gpu_ext._get_ptxas_isa_version()  # pyright: ignore
    except (ImportError, AttributeError):
        return 0


def _like(index: Array, values: ArrayLike) -> Array:
    return jnp.broadcast_to(values, index.shape)


def _as_bits(value: Register, bits: int) -> Register:
    return value if value.type == integer(bits) else arith.bitcast(integer(bits), value)
