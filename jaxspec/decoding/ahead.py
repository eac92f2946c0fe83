"""Lets the host go on while a GPU runs a program with loops.

By default the host tests each loop's condition, so such a call returns only when it is done.
"""

import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")

_OPTION = "xla_gpu_enable_command_buffer"
LOOPS_IN_GRAPHS = {_OPTION: "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"}


def running_ahead(jitted: Callable[..., Callable[P, T]]) -> Callable[P, T]:
    """`jitted()`, or on a GPU the same with its loops in a CUDA graph, unless the user chose."""
    plain, in_graph = jitted(), jitted(compiler_options=LOOPS_IN_GRAPHS)

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        is_free = jax.default_backend() == "gpu" and _OPTION not in os.environ.get("XLA_FLAGS", "")
        return (in_graph if is_free else plain)(*args, **kwargs)

    return run
