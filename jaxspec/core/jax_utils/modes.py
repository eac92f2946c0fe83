"""Makes the library behave the same under JAX's global modes: strict promotion and no `jit`."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypedDict, TypeVar, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.types import PyTree

P = ParamSpec("P")
T = TypeVar("T")


def standard_promotion(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, run under JAX's default rules for mixing ranks and dtypes.

    The stricter rules only turn results into errors, so code that meets them gives the same here.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*args, **kwargs)

    return run


class JitOptions(TypedDict, total=False):
    """The options of `jax.jit` that the library uses."""

    static_argnames: str | tuple[str, ...]
    donate_argnames: str | tuple[str, ...]
    inline: bool
    keep_unused: bool
    compiler_options: dict[str, str]


def jit(function: Callable[P, T], **options: Unpack[JitOptions]) -> Callable[P, T]:
    """`jax.jit` under standard promotion. `function` gets arrays even under `jax.disable_jit`."""
    names = list(inspect.signature(function).parameters)
    static = options.get("static_argnames", ())
    static = (static,) if isinstance(static, str) else static

    def as_arrays(arguments: dict[str, object]) -> dict[str, object]:
        return {
            name: value if name in static else jax.tree.map(_as_array, value)
            for name, value in arguments.items()
        }

    @standard_promotion
    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if not jit_is_disabled():
            return function(*args, **kwargs)
        by_position = dict(zip(names, args, strict=False))
        call: Callable[..., T] = function
        return call(*as_arrays(by_position).values(), **as_arrays(kwargs))

    return jax.jit(run, **options)


def scan(
    step: Callable[[T, PyTree], tuple[T, PyTree]], carry: T, inputs: PyTree, unroll: int = 1
) -> tuple[T, PyTree]:
    """`jax.lax.scan`, which under `jax.disable_jit` would refuse inputs of length 0."""
    with jax.disable_jit(jit_is_disabled() and len(jax.tree.leaves(inputs)[0]) > 0):
        return jax.lax.scan(step, carry, inputs, unroll=unroll)


def jit_is_disabled() -> bool:
    """Whether `jax.disable_jit` is in force."""
    return jax.config.jax_disable_jit  # pyright: ignore[reportAttributeAccessIssue]


def _as_array(leaf: object) -> object:
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray | np.generic | int | float) else leaf
