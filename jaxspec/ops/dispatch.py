"""Runs an operation on the chosen backend."""

import functools
from typing import Any

import jax
from jax import lax

from jaxspec.ops import xla
from jaxspec.ops.backend import backend_info, is_partitioned


def run(operation: str, *arrays: Any, backend: str, **static: Any) -> Any:
    """Calls the function that both backends have under the name `operation`.

    No gradient flows through it: which tokens are kept or drawn is a step function.
    """
    arrays = lax.stop_gradient(arrays)
    twin = functools.partial(getattr(xla, operation), **static)
    widest = max(static["vocab_size"], static.get("draft_vocab_size", 1))
    chosen = backend_info(backend, vocab_size=widest).name
    empty = any(leaf.size == 0 for leaf in jax.tree.leaves(arrays))
    if chosen == "xla" or empty or (backend == "auto" and is_partitioned(arrays[0])):
        return twin(*arrays)

    from jaxspec.ops import pallas  # Mosaic GPU is slow to import, and absent from older JAX.

    kernel = functools.partial(getattr(pallas, operation), **static)
    if backend == "pallas":
        return kernel(*arrays)
    # A machine with a GPU may still hold these arrays on its CPU.
    return lax.platform_dependent(*arrays, cuda=kernel, default=twin)
