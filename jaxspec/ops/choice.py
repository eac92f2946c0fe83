"""The one way to choose between a kernel and its twin."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from jax import lax

from jaxspec.core.types import Backend
from jaxspec.ops.backend import choose_backend, in_scope, refuse

P = ParamSpec("P")
T = TypeVar("T")


def choose(
    backend: Backend,
    kernel: Callable[P, T],
    twin: Callable[P, T],
    *,
    vocab_size: int = 1,
    needs: Mapping[str, bool] | None = None,
) -> Callable[P, T]:
    """`kernel` or `twin`. Their positional arguments are pytrees of arrays, and keywords static.

    Args:
        vocab_size: The length of the longest row, for a kernel that takes logits.
        needs: This kernel's own requirements: for each, words to follow "the kernel needs", and
            whether it is met. If one is not, `"auto"` takes the twin and `"pallas"` raises.
    """
    backend = in_scope(backend)
    if choose_backend(backend, vocab_size=vocab_size).name == "xla":
        return twin
    if lacks := [need for need, met in (needs or {}).items() if not met]:
        return refuse(f"the kernel needs {' and '.join(lacks)}") if backend == "pallas" else twin

    def run(*operands: P.args, **static: P.kwargs) -> T:
        fast, plain = functools.partial(kernel, **static), functools.partial(twin, **static)
        if backend == "auto":  # A machine with a GPU may still hold these arrays on its CPU.
            fast = functools.partial(lax.platform_dependent, cuda=fast, default=plain)
        return fast(*operands)

    return run
