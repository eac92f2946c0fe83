"""Argument checks, whose errors name the argument, what came and what is allowed."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

# What each kind of setting may be given as, and what it is stored as.
_KINDS: dict[type, tuple[tuple[Any, ...], Any, str]] = {
    float: ((jnp.floating, jnp.integer), np.float32, "real numbers"),
    int: ((jnp.integer,), np.int32, "integers"),
    bool: ((jnp.bool_,), np.bool_, "booleans"),
}
FLOAT_DTYPES = ("float32", "bfloat16", "float16")
"""Those that logits and weights may have."""


def concrete(value: Any) -> np.ndarray | None:
    """The value on the host, or None if it is traced or partly held by another process."""
    if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    return np.asarray(value)


def require(name: str, value: Any, valid: Callable[[Any], Any], allowed: str) -> None:
    """Raises ValueError if a concrete `value` has an element that is not `valid`."""
    known = concrete(value)
    if known is None:
        return
    bad = ~np.asarray(valid(known))
    if bad.any():
        index = [int(i) for i in np.argwhere(np.atleast_1d(bad))[0]]
        where = f" at index {index}" if bad.ndim else ""
        raise ValueError(f"{name} must be {allowed}; got {known[bad].flat[0]}{where}")


def setting(name: str, value: Any, kind: type) -> Any:
    """A scalar or array of `kind` (float, int or bool), in one form whatever form it came in.

    Host scalars become Python scalars, which are hashable, and all else float32, int32 or bool
    arrays. So `1` and `0.5` have one type, and passing one after the other does not recompile.
    """
    accepted, dtype, description = _KINDS[kind]
    try:
        traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a scalar or an array; got {value!r:.80}") from error
    if array.size and not any(jnp.issubdtype(array.dtype, base) for base in accepted):
        got = f"an array of {array.dtype}" if array.ndim or traced else repr(value)
        raise TypeError(f"{name} must hold {description}; got {got}")
    if kind is int and array.dtype != np.int32:
        require(name, array, lambda n: n == n.astype(np.int32), "within the range of int32")
    return array.astype(dtype) if array.ndim or traced else kind(array)


def check_per_row(name: str, value: Any, rows: tuple[int, ...]) -> None:
    """Raises unless `per_row` could broadcast `value`."""
    shape = np.shape(value)
    sizes = zip(shape, rows, strict=False)
    if len(shape) > len(rows) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"{name} must be a scalar or have one value a row, shape {rows}; got shape {shape}"
        )


def per_row(name: str, value: Any, rows: tuple[int, ...], dtype: Any = None) -> Array:
    """Broadcasts a setting over `rows`. It lines up from the left: `[B]` serves `[B, T]`."""
    array = jnp.asarray(value, dtype)
    check_per_row(name, array, rows)
    return jnp.broadcast_to(array.reshape(array.shape + (1,) * (len(rows) - array.ndim)), rows)


def as_logits(name: str, value: Any) -> Array:
    """An array of logits `[..., V]` in one of the supported dtypes."""
    try:
        logits = jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array; got {type(value).__name__}") from error
    if logits.dtype.name not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16 or float16; got {logits.dtype}")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"{name} must have shape [..., V] with V >= 1; got {logits.shape}")
    return logits


def static_int(name: str, value: Any, low: int, high: int | None = None) -> int:
    """A Python integer in `[low, high]`: an argument that decides a shape."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        got = "a traced value" if isinstance(value, Tracer) else repr(value)
        raise TypeError(f"{name} must be a Python integer, static under jit; got {got}")
    if value < low or (high is not None and value > high):
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {allowed}; got {value}")
    return int(value)


def positive(name: str, value: Any) -> float:
    """`value` as a finite float above 0."""
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number; got {value!r}")
    if not 0 < value < np.inf:
        raise ValueError(f"{name} must be finite and above 0; got {value}")
    return float(value)


def flag(name: str, value: Any, hint: str = "") -> bool:
    """True or False: an argument that decides what is computed, and so is static."""
    if not isinstance(value, bool | np.bool_):
        got = "a traced value" if isinstance(value, Tracer) else repr(value)
        raise TypeError(f"{name} must be True or False; got {got}{hint}")
    return bool(value)
