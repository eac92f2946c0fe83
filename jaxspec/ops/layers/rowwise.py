"""Lets the model's kernels keep their bits under JAX's transformations, and on a mesh.

An operation here takes `rows`, a pytree with the batch first, and then `weights`, which all rows
share. Its results have the batch first.
"""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import SequenceKey, keystr
from jax.typing import DTypeLike

from jaxspec.core.jax_utils.mesh import axis_names, mesh_of, vary, varying_axes
from jaxspec.core.types import Backend, PyTree, VocabAxis
from jaxspec.ops.backend import choose, is_partitioned
from jaxspec.ops.layers.quantized import Quantized, Weight

T = TypeVar("T")
Operation = Callable[[PyTree, PyTree], T]
Derivative = Callable[[tuple[PyTree, PyTree], tuple[PyTree, PyTree]], tuple[T, T]]

BATCH = "b"


class Cuts(NamedTuple):
    """A letter for each axis that devices may share out. Axes with one letter are cut alike.

    "." is an axis that stays whole, as do those after the last letter, or in the place of a "*".
    An axis that is summed always stays whole. So no mesh changes a bit.

    Attributes:
        operands: By name, such as "pending.keys". All arrays of a list have its name, and pairs of
            arrays have a pair of words. Other rows have `BATCH` first, and other weights nothing.
        results: For all of them.
        rows: The names of the rows, if those are a plain tuple.
    """

    operands: Mapping[str, str | tuple[str, str]]
    results: str
    rows: Sequence[str] = ()

    def words(self, rows: PyTree, weights: PyTree) -> list[str]:
        """The letters of each operand's array."""
        named = OrderedDict(zip(self.rows, rows, strict=True)) if self.rows else rows
        words = []
        for tree, default in ((named, BATCH), (weights, "")):
            for path, _ in jax.tree.leaves_with_path(tree):
                names = tuple(each for each in path if not isinstance(each, SequenceKey))
                word = self.operands.get(keystr(names, simple=True, separator="."), default)
                words.append(word if isinstance(word, str) else word[path[-1].idx])
        return words


def run_rowwise(
    backend: Backend,
    kernel: Operation[T],
    twin: Operation[T],
    operands: tuple[PyTree, PyTree],
    *,
    needs: Mapping[str, bool],
    cuts: Cuts,
    derivative: Derivative[T] | None = None,
) -> T:
    """Runs `kernel` or its XLA implementation `twin`, as `choose` decides.

    Under `vmap` and derivatives the values are still the kernel's. Tangents are the twin's, unless
    `derivative` gives values and tangents.
    """
    partitioned = is_partitioned(operands)
    if partitioned and mesh_of(operands).manual_axes:
        needs = {"every axis of the mesh to be manual, inside shard_map": False, **needs}

    def on_each_device(rows: PyTree, weights: PyTree) -> T:
        if partitioned:
            return _on_shards(kernel, cuts, rows, weights)
        # Inside shard_map, a kernel's results come typed as if all devices had the same.
        return vary(kernel(rows, weights), varying_axes((rows, weights)))

    chosen = choose(backend, on_each_device, twin, needs=needs)
    if chosen is twin:
        return twin(*operands)

    run = jax.custom_jvp(_mapped_as_rows(chosen))
    run.defjvp(derivative or (lambda at, along: (run(*at), jax.jvp(twin, at, along)[1])))
    return run(*operands)


def product_needs(dtype: DTypeLike, width: int) -> dict[str, bool]:
    """What all the kernels that keep a position's bits need, for rows of `width` in `dtype`."""
    return {
        "bfloat16 or float16": jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16),
        "a width that 8 divides": width > 0 and width % 8 == 0,
    }


def weight_needs(weight: Weight) -> dict[str, bool]:
    """What the products' kernels need of a weight's format."""
    if not isinstance(weight, Quantized):
        return {}
    group = weight.group or 64
    return {
        "rows of the quantised weight in whole 16 bytes": weight.values.shape[-1] % 16 == 0,
        "a scale for each 32 inputs, or for a multiple of 64": group == 32 or group % 64 == 0,
    }


def weight_cuts(letters: str) -> dict[str, str | tuple[str, str]]:
    """For `Cuts`: a projection's bias and its weight, quantised or not, are all cut alike."""
    names = "bias", "weight", "weight.values", "weight.scales", "weight.source"
    return dict.fromkeys(names, letters) | {"adapter": ("", letters)}


def kernels():  # noqa: ANN201 - A module, whose members pyright knows only if it infers them.
    from jaxspec.ops.layers import pallas  # Mosaic GPU is slow to import, and absent in older JAX.

    return pallas


def _mapped_as_rows(operation: Operation[T]) -> Operation[T]:
    run = jax.custom_batching.custom_vmap(lambda rows, weights: operation(rows, weights))

    @run.def_vmap
    def _(size: int, mapped: PyTree, rows: PyTree, weights: PyTree) -> tuple[PyTree, PyTree]:
        def with_axis(array: jax.Array, has_it: bool) -> jax.Array:
            return array if has_it else jnp.broadcast_to(array, (size, *array.shape))

        rows = jax.tree.map(with_axis, rows, mapped[0])
        if any(jax.tree.leaves(mapped[1])):
            each = rows, jax.tree.map(with_axis, weights, mapped[1])
            results = jax.lax.map(lambda operands: run(*operands), each)
        else:
            batch = jax.tree.leaves(rows)[0].shape[1]
            merge = functools.partial(jax.lax.collapse, start_dimension=0, stop_dimension=2)
            merged = run(jax.tree.map(merge, rows), weights)
            results = jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), merged)
        return results, jax.tree.map(lambda _: True, results)

    return lambda rows, weights: run(rows, weights)


def _on_shards(kernel: Operation[T], cuts: Cuts, rows: PyTree, weights: PyTree) -> T:
    """Runs a kernel on each device's shard of its operands, however XLA sharded them."""

    def run(rows: PyTree, weights: PyTree) -> T:
        # `custom_partitioning` refuses constants, unless a `jit` inside the function holds them.
        return jax.jit(kernel)(rows, weights)

    structure = jax.tree.structure((rows, weights))

    @functools.cache  # XLA asks again for every layer, and lowering a kernel takes a second.
    def lowered(shards: tuple[jax.ShapeDtypeStruct, ...], platform: str) -> Callable[..., PyTree]:
        flat = jax.jit(lambda *leaves: jax.tree.leaves(run(*structure.unflatten(leaves))))
        with jax.set_mesh(None):
            program = jax.export.export(flat, platforms=[platform])(*shards)
        return lambda *operands: program.call(*jax.tree.leaves(operands))

    given = cuts.words(rows, weights)

    def spelled(shapes: Sequence[Sequence[int]]) -> tuple[list[str], dict[str, int]]:
        """The letters of the operands and then the results; and how many units each letter has."""
        words = given + [cuts.results] * (len(shapes) - len(given))
        words = [_spell(word, len(shape)) for word, shape in zip(words, shapes, strict=True)]
        units: dict[str, int] = {}
        for word, shape in zip(words, shapes, strict=True):
            for letter, size in zip(word, shape, strict=True):
                units[letter] = math.gcd(units.get(letter, 0), size)
        return words, units

    def partition(mesh: Mesh, operands: PyTree, results: PyTree) -> tuple[PyTree, ...]:
        arrays, both = jax.tree.flatten((operands, results))
        words, units = spelled([array.shape for array in arrays])
        specs = [array.sharding.spec for array in arrays[: len(given)]]
        axes = _axes_to_cut(mesh, words, specs, units)
        shardings = [NamedSharding(mesh, PartitionSpec(*map(axes.get, word))) for word in words]
        of_operands, of_results = both.unflatten(shardings)
        shards = jax.tree.map(_shard_type, operands, of_operands)
        platform = "cuda" if (name := mesh.devices.flat[0].platform) == "gpu" else name
        return mesh, lowered(tuple(jax.tree.leaves(shards)), platform), of_results, of_operands

    def rule(_: Mesh, operands: PyTree, results: PyTree) -> tuple[str, dict[str, PyTree]]:
        shapes = [array.shape for array in (*operands, *results)]
        (words, units), terms, options = spelled(shapes), [], {}
        for index, (word, shape) in enumerate(zip(words, shapes, strict=True)):
            factors = []
            for axis, (letter, size) in enumerate(zip(word, shape, strict=True)):
                whole = f"whole{index}_{axis}"
                if letter != "." and size > units[letter] > 1:
                    options[whole] = size // units[letter]
                    factors.append(f"({letter} {whole})")
                else:
                    factors.append(letter if letter != "." and size == units[letter] else whole)
            terms.append(" ".join(factors))
        notation = f"{', '.join(terms[: len(given)])} -> {', '.join(terms[len(given) :])}"
        return notation, options

    call = custom_partitioning(run)
    call.def_partition(partition, sharding_rule=rule)
    # The results' types then name the mesh, which is how the next operation learns of it.
    with jax.sharding.use_abstract_mesh(mesh_of((rows, weights))):
        return call(rows, weights)


def _shard_type(array: jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(sharding.shard_shape(array.shape), array.dtype)


def _spell(word: str, ndim: int) -> str:
    return word.replace("*", "." * (ndim - len(word) + 1)).ljust(ndim, ".")


def _axes_to_cut(
    mesh: Mesh, words: Sequence[str], specs: Sequence[PartitionSpec], units: Mapping[str, int]
) -> dict[str, VocabAxis]:
    """The batch keeps its axes. Then weights and caches, which come last, keep theirs."""
    offers = [pair for each in zip(words, specs, strict=False) for pair in zip(*each, strict=False)]
    axes: dict[str, VocabAxis] = {}
    taken: set[str] = set()
    offers.sort(key=lambda offer: offer[0] == BATCH)
    for letter, axis in reversed(offers):
        names = axis_names(axis)
        if letter in (".", *axes) or not names or names & taken:
            continue
        devices = math.prod(mesh.shape[name] for name in names)
        if units[letter] % devices == 0:
            axes[letter] = axis
            taken |= names
    return axes
