"""Argument checks, whose errors name the argument, what came and what is allowed."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.types import FloatArrayLike, PyTree

# What each kind of setting may be given as, and what it is stored as.
_KINDS: dict[type, tuple[tuple[type, ...], type, str]] = {
    float: ((jnp.floating, jnp.integer), np.float32, "real numbers"),
    int: ((jnp.integer,), np.int32, "integers"),
    bool: ((jnp.bool_,), np.bool_, "booleans"),
}
FLOAT_DTYPES = ("float32", "bfloat16", "float16")
"""The dtypes that logits and weights may have."""


def is_traced(tree: PyTree) -> bool:
    """Whether any leaf is a tracer, as under `jit` or `vmap`."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def concrete(value: object) -> np.ndarray | None:
    """The value on the host, or None if it is traced or partly held by another process."""
    if is_traced(value):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    return np.asarray(value)


def require(
    name: str, value: object, valid: Callable[[np.ndarray], ArrayLike], allowed: str
) -> None:
    """Raises ValueError if a concrete `value` has an element that is not `valid`."""
    known = concrete(value)
    if known is None:
        return
    bad = ~np.asarray(valid(known))
    if bad.any():
        index = [int(i) for i in np.argwhere(np.atleast_1d(bad))[0]]
        where = f" at index {index}" if bad.ndim else ""
        raise ValueError(f"{name} must be {allowed}; got {known[bad].flat[0]}{where}")


def setting(name: str, value: object, kind: type) -> Any:
    """A scalar or array of `kind` (float, int or bool), in one form whatever form it came in.

    Concrete scalars become Python scalars, which are hashable, and all else float32, int32 or bool
    arrays. So `1`, `0.5` and `jnp.float32(0.5)` have one type, and share one compilation.
    """
    accepted, dtype, description = _KINDS[kind]
    try:
        on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        array = _device_array(value) if on_device else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a scalar or an array; got {value!r:.80}") from error
    if array.size and not any(jnp.issubdtype(array.dtype, base) for base in accepted):
        got = f"an array of {array.dtype}" if array.ndim or on_device else repr(value)
        raise TypeError(f"{name} must hold {description}; got {got}")
    if kind is int and array.dtype != np.int32:
        require(name, array, lambda n: n == n.astype(np.int32), "within the range of int32")
    scalar = None if array.ndim else concrete(array)
    return array.astype(dtype) if scalar is None else kind(scalar)


_device_array = standard_promotion(jnp.asarray)  # A list may mix dtypes.


def check_per_row(name: str, value: object, rows: tuple[int, ...]) -> None:
    """Raises unless `per_row` could broadcast `value`."""
    shape = np.shape(value)  # pyright: ignore[reportArgumentType, reportCallIssue]
    sizes = zip(shape, rows, strict=False)
    if len(shape) > len(rows) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{name} must be a scalar or have one value a row, shape {rows}; got shape {shape}"
        )


def per_row(
    name: str, value: object, rows: tuple[int, ...], dtype: DTypeLike | None = None
) -> Array:
    """Broadcasts a setting over `rows`. It lines up from the left: `[B]` serves `[B, T]`."""
    array = jnp.asarray(value, dtype)
    check_per_row(name, array, rows)
    return jnp.broadcast_to(array.reshape(array.shape + (1,) * (len(rows) - array.ndim)), rows)


def as_logits(name: str, value: FloatArrayLike) -> Array:
    """An array of logits `[..., V]` in one of `FLOAT_DTYPES`. Float64 becomes float32."""
    try:
        logits = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array; got {type(value).__name__}") from error
    if logits.dtype == np.float64:
        logits = logits.astype(jnp.float32)
    if logits.dtype.name not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16; got {logits.dtype}")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"{name} must have shape [..., V] with V >= 1; got {logits.shape}")
    return logits


def static_int(name: str, value: object, low: int, high: int | None = None) -> int:
    """A Python integer in `[low, high]`: an argument that decides a shape."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        got = "a traced value" if isinstance(value, Tracer) else repr(value)
        raise TypeError(f"{name} must be a Python integer, static under jit; got {got}")
    if value < low or (high is not None and value > high):
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}; got {value}")
    return int(value)


def positive(name: str, value: object) -> float:
    """`value` as a finite float above 0."""
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not 0 < value < np.inf:
        raise ValueError(f"{name} must be finite and above 0; got {value}")
    return float(value)


def flag(name: str, value: object, hint: str = "") -> bool:
    """True or False: an argument that decides what is computed, and so is static."""
    if not isinstance(value, bool | np.bool_):
        got = "a traced value" if isinstance(value, Tracer) else repr(value)
        raise TypeError(f"{name} must be True or False; got {got}{hint}")
    return bool(value)


def import_extra(module: str, purpose: str, extra: str = "hf") -> ModuleType:
    """Imports a module of an optional extra, or raises an error that says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}: pip install 'jaxspec-decoding[{extra}]'"
        ) from error
