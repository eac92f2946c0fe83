"""What CUDA threads can do and Pallas cannot say: gathers, atomics, scans and cluster memory.

Each instruction is inline PTX on a GPU and plain `jax.numpy` under the interpreter, so the
kernels built on them are ordinary Pallas. A block is one warpgroup of 128 threads.
"""

from pallas_kernels.simt.inline import Ref
from pallas_kernels.simt.layouts import CHUNK, THREADS, TILE, across, full, iota, layout_of, padded
from pallas_kernels.simt.memory import gather, reserve, scatter, sync
from pallas_kernels.simt.registers import regroup
from pallas_kernels.simt.scan import cumsum
from pallas_kernels.simt.tiles import as_float32, load_tile, token_ids

__all__ = [
    "CHUNK",
    "THREADS",
    "TILE",
    "Ref",
    "across",
    "as_float32",
    "cumsum",
    "full",
    "gather",
    "iota",
    "layout_of",
    "load_tile",
    "padded",
    "regroup",
    "reserve",
    "scatter",
    "sync",
    "token_ids",
]
