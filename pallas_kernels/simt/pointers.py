"""Refs as addresses, and a ref that is chosen at run time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref

# Pallas has no type that covers its refs, their views and the arrays that they stand for.
Ref = Any
Register = ir.Value


@dataclass(frozen=True)
class OneOf:
    """`refs[index]`, among refs of one shape and dtype. One copy of the code serves them all."""

    index: Array
    refs: Sequence[Ref]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.refs[0].shape

    @property
    def dtype(self) -> jnp.dtype:
        return self.refs[0].dtype

    def __getitem__(self, where: object) -> Array:
        return jnp.stack([ref[where] for ref in self.refs])[self.index]

    def __setitem__(self, where: object, values: Array) -> None:
        for index, ref in enumerate(self.refs):
            ref[where] = jnp.where(self.index == index, values, ref[where])


class Pointer(NamedTuple):
    """The start of a ref: 32 bits wide in shared memory, and 64 in global memory."""

    start: Register
    space: str
    itemsize: int

    @classmethod
    def to(cls, ref: Register, itemsize: int) -> "Pointer":
        if mgpu.utils.is_smem_ref(ref):
            return cls(llvm.ptrtoint(integer(32), mgpu.utils.memref_ptr(ref)), "shared", itemsize)
        # Not `memref_ptr`, which counts a boolean as one bit where XLA gives it a byte.
        base = arith.index_cast(integer(64), memref.extract_aligned_pointer_as_index(ref))
        offset = arith.index_cast(integer(64), memref.extract_strided_metadata(ref)[1])
        return cls(
            arith.addi(base, arith.muli(offset, constant(itemsize, offset))), "global", itemsize
        )

    def address(self, index: Register) -> Register:
        index = arith.extsi(integer(64), index) if self.space == "global" else index
        return arith.addi(self.start, arith.muli(index, constant(self.itemsize, index)))


def integer(bits: int) -> ir.IntegerType:
    return ir.IntegerType.get_signless(bits)


def constant(value: int, like: Register) -> Register:
    return arith.constant(like.type, value)
