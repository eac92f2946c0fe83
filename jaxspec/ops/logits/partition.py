"""Runs the operations on a mesh's automatic axes, where only the compiler knows the layout.

Every function here takes an operation whose arguments are `LogitRows`, then other pytrees.
"""

from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.core.checks import per_row
from jaxspec.core.jax_utils.mesh import compiler_devices, mesh_of, vary, varying_axes
from jaxspec.core.keys import request_words
from jaxspec.core.types import PyTree, VocabAxis
from jaxspec.ops.logits.types import LogitRows, Seeds
from jaxspec.ops.logits.vocabulary import WHOLE

Operation = Callable[..., PyTree]

_PIECES = "jaxspec_pieces"


def in_pieces(in_xla: Operation, *arrays: PyTree) -> PyTree:
    """Runs an XLA operation under `vmap`, on a vocabulary cut into a piece for each device.

    However the compiler splits the vocabulary, a device then holds whole pieces. Devices exchange
    only the operation's collectives, which `vmap` turns into sums over the pieces.
    """
    count = compiler_devices(arrays)
    arrays = _at_one_width(arrays, multiple_of=count)
    if mesh_of(arrays).manual_axes:
        return _in_shards(in_xla, arrays)
    pieces = _map(arrays, lambda x: x.reshape(*x.shape[:-1], count, -1), lambda x: x)
    axes = _map(arrays, lambda x: x.ndim - 1, lambda _: None)

    def run(*piece: PyTree) -> PyTree:
        return in_xla(*_split_along(piece, _PIECES))

    return jax.vmap(run, axes, None, axis_name=_PIECES)(*pieces)


def _in_shards(in_xla: Operation, arrays: PyTree) -> PyTree:
    """`in_pieces` inside `shard_map`, which refuses `vmap`'s collectives.

    The mesh's automatic axes split the vocabulary instead.
    """
    axes = mesh_of(arrays).auto_axes
    specs = _map(
        arrays, lambda x: PartitionSpec(*[None] * (x.ndim - 1), axes), lambda _: PartitionSpec()
    )
    mapped = jax.shard_map(
        lambda *shard: in_xla(*_split_along(shard, axes)),
        in_specs=specs,
        out_specs=PartitionSpec(),
        axis_names=set(axes),
        check_vma=False,
    )
    return vary(mapped(*arrays), varying_axes(arrays))


def by_rows(kernel: Operation, fallback: Operation, rank: int, *arrays: PyTree) -> PyTree:
    """Runs a kernel on each device's rows, which are the first `rank` axes of the logits.

    If the compiler splits the vocabulary too, `fallback` runs instead, with that `vocab_axis`.
    """
    arrays = _at_one_width(_one_a_row(arrays, arrays[0].shape[:rank]), multiple_of=1)

    @jax.custom_batching.custom_vmap
    def run(*arrays: PyTree) -> PyTree:
        return _partitioned(kernel, fallback, rank, arrays)

    @run.def_vmap
    def _(size: int, mapped: PyTree, *arrays: PyTree) -> tuple[PyTree, PyTree]:
        def with_axis(array: PyTree, has_it: bool) -> PyTree:
            return array if has_it else jnp.broadcast_to(array, (size, *array.shape))

        results = by_rows(kernel, fallback, rank + 1, *jax.tree.map(with_axis, arrays, (*mapped,)))
        return results, jax.tree.map(lambda _: True, results)

    return run(*arrays)


def _partitioned(kernel: Operation, fallback: Operation, rank: int, arrays: PyTree) -> PyTree:
    """Tells the compiler that rows are independent, and what to run on each device."""

    def partition(mesh: Mesh, operands: PyTree, results: PyTree) -> tuple[PyTree, ...]:
        spec = operands[0].logits.sharding.spec
        rows, ids = spec[:rank], spec[-1]

        def of_logits(array: PyTree) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*rows, *[None] * (array.ndim - rank - 1), ids))

        def of_rows(_: PyTree) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*rows))

        def run(*shard: PyTree) -> PyTree:
            return kernel(*shard) if ids is None else fallback(*_split_along(shard, ids))

        return mesh, run, jax.tree.map(of_rows, results), _map(operands, of_logits, of_rows)

    def rule(mesh: Mesh, operands: PyTree, results: PyTree) -> tuple[str, dict[str, PyTree]]:
        is_logits = jax.tree.leaves(_map(arrays, lambda _: True, lambda _: False))
        names = [
            [f"row{axis}" if axis < rank else f"whole{index}_{axis}" for axis in range(array.rank)]
            for index, array in enumerate([*operands, *results])
        ]
        for own, wide in zip(names, is_logits, strict=False):
            if wide:
                own[-1] = "ids"
        terms = [" ".join(own) for own in names]
        whole = tuple(name for own in names for name in own if name.startswith("whole"))
        notation = f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}"
        return notation, {"need_replication_factors": whole}

    call = custom_partitioning(lambda *whole: kernel(*whole))
    call.def_partition(partition, sharding_rule=rule)
    return call(*arrays)


def _split_along(arrays: PyTree, axis: VocabAxis) -> PyTree:
    """Sets the `vocab_axis` of all rows among `arrays`."""

    def is_rows(node: object) -> bool:
        return isinstance(node, LogitRows)

    return jax.tree.map(
        lambda node: replace(node, vocab_axis=axis) if is_rows(node) else node,
        arrays,
        is_leaf=is_rows,
    )


def _one_a_row(arrays: PyTree, rows: tuple[int, ...]) -> PyTree:
    """Gives every array an entry for each row, so that a device's rows need nothing else."""

    def spread(array: PyTree) -> PyTree:
        return per_row("an argument", array, rows + jnp.shape(array)[len(rows) :])

    def visit(node: PyTree) -> PyTree:
        if not isinstance(node, Seeds):
            return spread(node)
        words = request_words(node.words, rows) if node.by_index else node.words
        words = jnp.stack([spread(words[..., half]) for half in (0, 1)], axis=-1)
        return replace(node, words=words, position=spread(node.position), by_index=False)

    return jax.tree.map(visit, arrays, is_leaf=lambda node: isinstance(node, Seeds))


def _at_one_width(arrays: PyTree, multiple_of: int) -> PyTree:
    """Pads the target's and the draft's logits alike, so that their shards hold the same ids."""
    widest = max(jax.tree.leaves(_map(arrays, lambda x: x.shape[-1], lambda _: 0)))
    return _map(arrays, lambda x: WHOLE.fit(x, widest + -widest % multiple_of, 0), lambda x: x)


def _map(
    arrays: PyTree, on_logits: Callable[[PyTree], PyTree], on_others: Callable[[PyTree], PyTree]
) -> PyTree:
    """Maps one function over the logits among `arrays`, and another over the other leaves."""

    def visit(path: PyTree, leaf: PyTree) -> PyTree:
        is_logits = getattr(path[-1], "name", None) == "logits"
        return on_logits(leaf) if is_logits else on_others(leaf)

    return jax.tree.map_with_path(visit, tuple(arrays))
