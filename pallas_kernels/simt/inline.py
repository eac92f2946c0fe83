"""Runs inline PTX on Pallas arrays and refs, which it sees as registers and pointers."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.simt.layouts import laid_out, layout_of
from pallas_kernels.simt.pointers import OneOf, Pointer, Ref, Register, constant


def inline(
    emit: Callable[..., Sequence[Sequence[Register]] | None],
    ref: Ref | list[Ref] | None,
    arrays: Sequence[ArrayLike],
    results: Sequence[jax.ShapeDtypeStruct] = (),
    *,
    writes: bool = False,
    transforms: tuple[object, ...] = (),
) -> tuple[Array, ...]:
    """Calls `emit` with a pointer to each ref, and each array as one thread's elements.

    `emit` returns such a list of elements for each result. `transforms` are those of the first ref.
    """
    refs = [] if ref is None else ref if isinstance(ref, list) else [ref]
    if isinstance(ref, OneOf):
        refs, arrays = ref.refs, [*arrays, ref.index]
    arrays = [laid_out(jnp.asarray(array)) for array in arrays]
    itemsizes = [each.dtype.itemsize for each in refs]

    def body(
        _: mgpu.LaunchContext, *operands: Register | mgpu.FragmentedArray
    ) -> tuple[mgpu.FragmentedArray, ...]:
        buffers = [each for each in operands if isinstance(each, Register)]
        pointers = list(map(Pointer.to, buffers, itemsizes))
        elements = [_elements(each) for each in operands if not isinstance(each, Register)]
        if isinstance(ref, OneOf):
            pointers = [_choose(elements.pop()[0], pointers)]
        return tuple(map(_fragments, emit(*pointers, *elements) or (), results))

    # Of a list of refs, only the first is written.
    ref_types = [
        ref_type(writes and (ref is not refs or i == 0), () if i else transforms)
        for i in range(len(refs))
    ]
    return plgpu.inline_mgpu(
        arg_types=ref_types + [layout_of(a.shape) for a in arrays],
        return_type=tuple(
            plgpu.ShapeDtypeStruct(r.shape, r.dtype, layout_of(r.shape)) for r in results
        ),
    )(body)(*refs, *arrays)


def ptx(code: str, constraints: str, *operands: Register, out: ir.Type | None = None) -> Register:
    """One statement of inline PTX, which stays in order with other accesses to memory."""
    result = ir.Type.parse("!llvm.void") if out is None else out
    return llvm.inline_asm(
        result,
        list(operands),
        code,
        f"{constraints},~{{memory}}".lstrip(","),
        has_side_effects=True,
    )


def ptx_results(
    code: str, constraints: str, *operands: Register, out: Sequence[ir.Type]
) -> list[Register]:
    """`ptx` with several results."""
    results = ptx(code, constraints, *operands, out=llvm.StructType.get_literal(list(out)))
    return [llvm.extractvalue(kind, results, [index]) for index, kind in enumerate(out)]


def _choose(index: Register, pointers: Sequence[Pointer]) -> Pointer:
    start = pointers[0].start
    for number, pointer in enumerate(pointers[1:], 1):
        chosen = arith.cmpi(arith.CmpIPredicate.eq, index, constant(number, index))
        start = arith.select(chosen, pointer.start, start)
    return pointers[0]._replace(start=start)


def ref_type(writes: bool, transforms: tuple[object, ...]) -> plgpu.RefType:
    # Newer JAX refuses code that may write to an input, and lets it say that it does not.
    access: dict[str, bool] = {"write": writes} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(transforms, **access)  # pyright: ignore[reportArgumentType]


def _elements(fragments: mgpu.FragmentedArray) -> list[Register]:
    elements = []
    for register in fragments.registers.flat:
        if isinstance(register.type, ir.VectorType):
            elements += [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]
        else:
            elements.append(register)
    return elements


def _fragments(elements: Sequence[Register], result: jax.ShapeDtypeStruct) -> mgpu.FragmentedArray:
    layout = layout_of(result.shape).to_mgpu()
    dtype = mgpu.utils.dtype_to_ir_type(result.dtype)
    elements = [e if e.type == dtype else arith.bitcast(dtype, e) for e in elements]
    registers = np.empty(layout.registers_shape(result.shape), dtype=object)
    register_type, run = layout.registers_element_type(dtype), len(elements) // registers.size
    for i in range(registers.size):
        group = elements[i * run : (i + 1) * run]
        is_vector = isinstance(register_type, ir.VectorType)
        registers.flat[i] = vector.from_elements(register_type, group) if is_vector else group[0]
    signed = mgpu.utils.is_signed(result.dtype)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=signed)
