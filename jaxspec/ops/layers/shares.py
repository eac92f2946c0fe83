"""Runs a model's kernel on each device's shard of its operands, however XLA sharded them."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.core.jax_utils.mesh import axis_names
from jaxspec.core.types import PyTree, VocabAxis

T = TypeVar("T")

BATCH, SUMMED = "b", "k"
_LEAST_SUMMED = 8  # A share of a sum is a multiple of this.


class Cuts(NamedTuple):
    """A letter for each axis that devices may share out. Axes with one letter are cut alike.

    "." is an axis that stays whole, as do those after the last letter, or in the place of a "*".

    Attributes:
        operands: By their fields' names. Other rows have `BATCH` first, and other weights nothing.
        results: For all of them.
    """

    operands: Mapping[str, str]
    results: str


def on_shares(
    kernel: Callable[[PyTree, PyTree, VocabAxis], T], cuts: Cuts, rows: PyTree, weights: PyTree
) -> T:
    """`kernel(rows, weights, axis)` runs as under `shard_map`, with `SUMMED` cut along `axis`."""

    def letters_of(tree: PyTree, default: str) -> list[str]:
        paths = jax.tree.leaves_with_path(tree)
        names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
        return [cuts.operands.get(name, default) for name in names]

    given = letters_of(rows, BATCH) + letters_of(weights, "")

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
        arrays, structure = jax.tree.flatten((operands, results))
        words, units = spelled([array.shape for array in arrays])
        specs = [array.sharding.spec for array in arrays[: len(given)]]
        axes = _axes_to_cut(mesh, words, specs, units)
        shardings = [NamedSharding(mesh, PartitionSpec(*map(axes.get, word))) for word in words]
        of_operands, of_results = structure.unflatten(shardings)
        axis = axes.get(SUMMED)
        return mesh, lambda rows, weights: kernel(rows, weights, axis), of_results, of_operands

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

    # `custom_partitioning` refuses a function with constants, unless a `jit` inside it holds them.
    whole = jax.jit(lambda rows, weights: kernel(rows, weights, None))
    call = custom_partitioning(lambda rows, weights: whole(rows, weights))
    call.def_partition(partition, sharding_rule=rule)
    return call(rows, weights)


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
        if units[letter] % (devices * (_LEAST_SUMMED if letter == SUMMED else 1)) == 0:
            axes[letter] = axis
            taken |= names
    return axes
