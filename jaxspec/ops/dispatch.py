"""Runs an operation on the chosen backend, on one device or on a mesh."""

import functools
from typing import Any, NoReturn

import jax
from jax import lax

from jaxspec.core.mesh import mesh_of, vary, vary_alike, varying_axes
from jaxspec.ops import xla
from jaxspec.ops.backend import backend_info, is_partitioned
from jaxspec.ops.partition import by_rows, in_pieces
from jaxspec.ops.vocabulary import Vocabulary


def run(operation: str, *arrays: Any, backend: str, vocab_axis: Any = None, **static: Any) -> Any:
    """Calls the function that both backends have under the name `operation`.

    No gradient flows through it: which tokens are kept or drawn is a step function.
    """
    arrays = vary_alike(lax.stop_gradient(arrays), apart_from=vocab_axis)
    twin = functools.partial(getattr(xla, operation), **static)
    widest = max(static["vocab_size"], static.get("draft_vocab_size", 1))
    chosen = backend_info(backend, vocab_size=widest).name
    # The kernels take whole rows.
    on_shards = _refuse_shards if backend == "pallas" else twin
    if vocab_axis is not None:
        return on_shards(*arrays, vocab=Vocabulary(vocab_axis))
    if any(leaf.size == 0 for leaf in jax.tree.leaves(arrays)):
        return twin(*arrays)

    partitioned = is_partitioned(arrays)
    if partitioned:
        twin = functools.partial(in_pieces, twin)
    if chosen == "xla":
        return twin(*arrays)
    if partitioned and mesh_of(arrays).manual_axes:
        if backend == "pallas":
            _refuse("inside shard_map, the kernels need every axis of the mesh to be manual")
        return twin(*arrays)

    kernel = functools.partial(_kernel, operation, **static)
    if partitioned:
        rank = arrays[0].ndim - (2 if operation == "verify" else 1)
        kernel = functools.partial(by_rows, kernel, on_shards, rank)
    if backend == "pallas":
        return kernel(*arrays)
    # A machine with a GPU may still hold these arrays on its CPU.
    return lax.platform_dependent(*arrays, cuda=kernel, default=twin)


def _kernel(operation: str, *arrays: Any, **static: Any) -> Any:
    from jaxspec.ops import pallas  # Mosaic GPU is slow to import, and absent from older JAX.

    # Inside shard_map, a kernel's results come typed as if all devices had the same.
    return vary(getattr(pallas, operation)(*arrays, **static), varying_axes(arrays))


def _refuse_shards(*_: Any, vocab: Vocabulary) -> NoReturn:
    _refuse(f"the kernels take whole rows, and the vocabulary is split along {vocab.axis!r}")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"backend='pallas' cannot run: {reason}. Use 'auto' or 'xla'.")
