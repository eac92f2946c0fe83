"""Checks that the steps share."""

import math
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxspec.core.checks import as_logits, check_per_row, require, setting, static_int
from jaxspec.core.keys import key_words
from jaxspec.core.params import SamplingParams, as_params
from jaxspec.ops import Seeds, backend_info


def checked_rows(
    logits: Any, params: Any, vocab_size: Any, backend: Any, prefix: str = ""
) -> tuple[Array, SamplingParams, int]:
    """The logits, parameters and vocabulary size of a step, checked against each other."""
    logits = as_logits(f"{prefix}logits", logits)
    params = as_params("params", params)
    params.check_rows(logits.shape[:-1])
    size = checked_vocab_size(vocab_size, logits)
    backend_info(backend, vocab_size=size)
    return logits, params, size


def checked_vocab_size(vocab_size: Any, logits: Array) -> int:
    width = logits.shape[-1]
    return width if vocab_size is None else static_int("vocab_size", vocab_size, 1, width)


def row_setting(name: str, value: Any, kind: type, rows: tuple[int, ...]) -> Any:
    """A checked scalar or per-row argument, not yet broadcast; None stays None."""
    if value is None:
        return None
    value = setting(name, value, kind)
    check_per_row(name, value, rows)
    return value


def checked_seeds(key: Any, position: Any, rows: tuple[int, ...]) -> Seeds:
    """Gives every row an address of its own: by its index, its key or its position."""
    words = key_words(key)
    position = row_setting("position", 0 if position is None else position, int, rows)
    require("position", position, lambda p: p >= 0, "at least 0")
    position = jnp.asarray(position, jnp.int32)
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
