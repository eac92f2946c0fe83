"""What CUDA threads can do and Pallas cannot say: gathers, atomics, scans and cluster memory.

Each instruction is inline PTX on a GPU and plain `jax.numpy` under the interpreter, so the
kernels built on them are ordinary Pallas. A block is one warpgroup of 128 threads.

One trap: Mosaic treats `jnp.where(vector, scalar_integer, ...)` as unsigned. Keep such results
at 0 or above, and out of the results of a loop or branch.
"""

from pallas_kernels.simt.branchless import add_down, equal, fmin, greater, max_or_nan
from pallas_kernels.simt.layouts import (
    CHUNK,
    THREADS,
    TILE,
    across,
    cond,
    full,
    iota,
    lanes,
    layout_of,
    padded,
    pick,
)
from pallas_kernels.simt.lists import append_pairs, pair_list
from pallas_kernels.simt.memory import fetch_and_increment, gather, scatter, sync, with_shared
from pallas_kernels.simt.pointers import OneOf, Ref
from pallas_kernels.simt.scan import cumsum, regroup, thread_sums
from pallas_kernels.simt.tiles import as_float32, load_tile, token_ids

__all__ = [
    "CHUNK",
    "THREADS",
    "TILE",
    "OneOf",
    "Ref",
    "across",
    "add_down",
    "append_pairs",
    "as_float32",
    "cond",
    "cumsum",
    "equal",
    "fetch_and_increment",
    "fmin",
    "full",
    "gather",
    "greater",
    "iota",
    "lanes",
    "layout_of",
    "load_tile",
    "max_or_nan",
    "padded",
    "pair_list",
    "pick",
    "regroup",
    "scatter",
    "sync",
    "thread_sums",
    "token_ids",
    "with_shared",
]
