"""Checks the arguments that the sampling and verifying steps share."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxspec.core.checks import as_logits, check_per_row, require, setting, static_int
from jaxspec.core.jax_utils.mesh import axis_names, varying_axes
from jaxspec.core.keys import check_key_in_shards, key_words
from jaxspec.core.params import SamplingParams, as_params, check_params
from jaxspec.core.types import (
    Backend,
    FloatArrayLike,
    IntLike,
    KeyLike,
    PerRowInt,
    PyTree,
    VocabAxis,
)
from jaxspec.ops import LogitRows, Seeds, Vocabulary, backend_info


def checked_rows(
    logits: FloatArrayLike,
    params: SamplingParams | None,
    vocab_size: IntLike | None,
    backend: Backend,
    vocab_axis: VocabAxis,
    prefix: str = "",
) -> LogitRows:
    """A step's logits and parameters, checked against each other. `prefix` is for errors."""
    logits = as_logits(f"{prefix}logits", logits)
    params = as_params("params", params)
    check_params(params, logits.shape[:-1])
    size = checked_vocab_size(vocab_size, logits, vocab_axis)
    backend_info(backend, vocab_size=size)
    return LogitRows(logits, params, size, backend, vocab_axis)


def checked_vocab_size(
    vocab_size: IntLike | None, logits: Array, vocab_axis: VocabAxis = None
) -> int:
    """The argument `vocab_size`; by default, the width of the logits over all their shards."""
    _check_vocab_axis(vocab_axis, logits)
    width = Vocabulary(vocab_axis).width(logits)
    return width if vocab_size is None else static_int("vocab_size", vocab_size, 1, width)


def _check_vocab_axis(vocab_axis: VocabAxis, logits: Array) -> None:
    """Raises unless `vocab_axis` is None, or names mapped axes that may split `logits`."""
    if vocab_axis is None:
        return
    names = vocab_axis if isinstance(vocab_axis, tuple) else (vocab_axis,)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"vocab_axis must be a name, a tuple of names or None; got {vocab_axis!r}")
    try:
        tracked = varying_axes(lax.axis_index(vocab_axis))  # Empty if shard_map does not check.
    except NameError:
        raise ValueError(
            f"vocab_axis must be a manual axis of an enclosing shard_map; got {vocab_axis!r}. "
            "Under jit alone, leave it out"
        ) from None
    if whole := sorted((tracked & axis_names(vocab_axis)) - varying_axes(logits)):
        raise ValueError(
            f"vocab_axis must be an axis that the logits are split along; got {whole[0]!r}, along "
            "which they are all the same"
        )


def row_setting(name: str, value: object, kind: type, rows: tuple[int, ...]) -> PyTree:
    """A checked scalar or per-row argument, not yet broadcast; None stays None."""
    if value is None:
        return None
    value = setting(name, value, kind)
    check_per_row(name, value, rows)
    return value


def checked_seeds(
    key: KeyLike, position: PerRowInt | None, rows: tuple[int, ...], vocab_axis: VocabAxis
) -> Seeds:
    """A step's `key` and `position`, checked so that no two rows draw with the same noise."""
    words = key_words(key)
    check_key_in_shards(words, rows, vocab_axis)
    position = row_setting("position", 0 if position is None else position, int, rows)
    require("position", position, lambda p: p >= 0, "at least 0")
    position = jnp.asarray(np.int32(position) if isinstance(position, int) else position)
    keyed = words.shape[:-1]
    if keyed != rows[: len(keyed)]:
        raise ValueError(f"key must be one key or one a row, shape {rows}; got shape {keyed}")
    sharing = rows[len(keyed) :]
    if keyed and math.prod(sharing) > 1 and position.shape[len(keyed) :] != sharing:
        raise ValueError(
            f"rows that share a key need a position each: with keys of shape {keyed}, position "
            f"must have shape {rows}; got shape {position.shape}"
        )
    return Seeds(words, position, by_index=not keyed and bool(rows))
