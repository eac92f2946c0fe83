"""Names a module's weights, fills a module from named tensors, and casts weights for files."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxspec.core.checks import FLOAT_DTYPES
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.types import AnyArray, PyTree
from jaxspec.ops.layers.quantized import Quantized

TreeDrafts = TypeVar("TreeDrafts")


def named_weights(
    model: PyTree, is_leaf: Callable[[object], bool] | None = None
) -> dict[str, PyTree]:
    """The leaves of a module, in order, by names such as `layers.0.mlp.up.weight`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): weight
        for path, weight in jax.tree.leaves_with_path(model, is_leaf)
    }


def fill_weights(
    tree: TreeDrafts, read: Callable[[str, PyTree], AnyArray | Quantized]
) -> TreeDrafts:
    """`tree` with each leaf replaced by `read(name, leaf)`. A leaf may be just a shape.

    The largest are read first, so that their temporary copies are made while little else is held.
    """
    weights = named_weights(tree)
    for name in sorted(weights, key=lambda name: -np.size(weights[name])):
        weights[name] = read(name, weights[name])
    return jax.tree.unflatten(jax.tree.structure(tree), weights.values())


def as_dtype(dtype: DTypeLike) -> np.dtype:
    """One of the dtypes that weights may have."""
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = None
    if dtype is None or name not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(FLOAT_DTYPES)}; got {dtype!r}")
    return jnp.dtype(dtype)


def cast(name: str, weight: AnyArray, dtype: np.dtype) -> np.ndarray:
    """A weight as a contiguous host array of `dtype`, unless it would overflow."""
    source = np.asarray(weight)
    with np.errstate(over="ignore"):
        result = source.astype(dtype, order="C", copy=False)
    if dtype == np.float16 and (np.isinf(result) & ~np.isinf(source)).any():
        raise ValueError(f"dtype float16 cannot hold the values of {name}; use bfloat16 or float32")
    return result


def widened_on_host(weight: Quantized) -> np.ndarray:
    """`weight.widen()`. The device holds one expert's result at a time."""
    result = np.empty(weight.shape, weight.dtype)
    for expert in np.ndindex(weight.shape[:-2]):
        result[expert] = _widen_one(weight, expert)
    return result


@jit
def _widen_one(weight: Quantized, expert: tuple[jax.Array, ...]) -> jax.Array:
    return jax.tree.map(lambda part: part[expert], weight).widen()
