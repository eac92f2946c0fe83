"""The one way to choose between a kernel and its twin."""

import functools
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import jax
from jax import lax

from jaxspec.core.types import Backend, PyTree
from jaxspec.ops.backend import backend_info, refuse

P = ParamSpec("P")
T = TypeVar("T")


def choose(
    backend: Backend,
    kernel: Callable[P, T],
    twin: Callable[P, T],
    *,
    vocab_size: int = 1,
    needs: Mapping[str, bool] | None = None,
    transforms_by_twin: bool = False,
) -> Callable[P, T]:
    """`kernel` or `twin`. Their positional arguments are pytrees of arrays, and keywords static.

    Args:
        vocab_size: The length of the longest row, for a kernel that takes logits.
        needs: This kernel's own requirements: for each, words to follow "the kernel needs", and
            whether it is met. If one is not, `"auto"` takes the twin and `"pallas"` raises.
        transforms_by_twin: Whether derivatives and `vmap` of the kernel are the twin's.
    """
    if backend_info(backend, vocab_size=vocab_size).name == "xla":
        return twin
    if lacks := [need for need, met in (needs or {}).items() if not met]:
        return refuse(f"the kernel needs {' and '.join(lacks)}") if backend == "pallas" else twin

    def run(*operands: P.args, **static: P.kwargs) -> T:
        fast, plain = functools.partial(kernel, **static), functools.partial(twin, **static)
        if backend == "auto":  # A machine with a GPU may still hold these arrays on its CPU.
            fast = functools.partial(lax.platform_dependent, cuda=fast, default=plain)
        return (_transformed_as(plain, fast) if transforms_by_twin else fast)(*operands)

    return run


def _transformed_as(twin: Callable[..., T], kernel: Callable[..., T]) -> Callable[..., T]:
    run = jax.custom_batching.custom_vmap(lambda *operands: kernel(*operands))

    @run.def_vmap
    def _(_: int, mapped: PyTree, *operands: PyTree) -> tuple[T, PyTree]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        results = jax.vmap(twin, axes)(*operands)
        return results, jax.tree.map(lambda _: True, results)

    differentiable = jax.custom_jvp(lambda *operands: run(*operands))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(twin, primals, tangents))
    return differentiable
