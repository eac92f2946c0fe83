"""Reads tokens that are to follow others, in each of the forms that users give them."""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxspec.core.checks import is_traced, require, setting
from jaxspec.core.limits import bucket
from jaxspec.core.prompts import check_prompt_ids, is_matrix, is_padded
from jaxspec.core.types import AnyArray, TokenIds

_CONTINUATION_FORMS = (
    "a list of lists of token ids, an array [B, T] padded at the end with -1, or a pair of an "
    "array [B, T] and lengths [B]"
)


class Continuations(NamedTuple):
    """Tokens `[B, T]`, of which each row has `lengths`. With None for those, -1 is the padding."""

    tokens: AnyArray
    lengths: AnyArray | None

    def counts(self) -> AnyArray:
        """How many tokens each row has. What came from the host stays there."""
        if self.lengths is not None:
            return self.lengths
        places = np.arange(1, self.tokens.shape[1] + 1, dtype=np.int32)[None]
        return ((self.tokens != -1).astype(np.int32) * places).max(axis=1)

    def are_valid(self, vocab_size: int) -> Bool[Array, " B"]:
        """Which rows have ids and a length in range. Concrete values were checked on the host."""
        counts, width = self.counts(), self.tokens.shape[1]
        known = (self.tokens >= 0) & (self.tokens < vocab_size)
        is_padding = jnp.arange(width) >= counts[:, None]
        return jnp.all(known | is_padding, axis=1) & (counts >= 0) & (counts <= width)


def as_continuations(
    name: str, value: AnyArray | Sequence[TokenIds | None], batch_size: int, vocab_size: int
) -> Continuations:
    """The argument `name`, checked. None in a list is an empty row.

    Lists and NumPy arrays are padded to a bucket, so that a new length compiles nothing.
    """
    if is_padded(value):
        given = Continuations(setting(name, value[0], int), setting("lengths", value[1], int))
    elif is_matrix(value):
        given = Continuations(setting(name, value, int), None)
    elif isinstance(value, list | tuple) and value:
        given = _continuations_from_lists(name, value)
    else:
        got = f"shape {value.shape}" if isinstance(value, AnyArray) else f"{value!r:.80}"
        raise TypeError(f"{name} must be {_CONTINUATION_FORMS}; got {got}")
    rows, width = given.tokens.shape
    if rows != batch_size:
        raise ValueError(f"{name} must have an entry for each row, {batch_size}; got {rows}")
    if given.lengths is not None:
        label = f"the lengths of {name}"
        if np.shape(given.lengths) != (rows,):
            raise ValueError(f"{label} must have shape ({rows},); got {np.shape(given.lengths)}")
        require(label, given.lengths, lambda n: (n >= 0) & (n <= width), f"from 0 to {width}")
    if not width:
        return Continuations(np.full((rows, bucket(0)), -1, np.int32), given.lengths)
    check_prompt_ids(given.tokens, given.counts(), vocab_size, name)
    if isinstance(given.tokens, np.ndarray):
        padding = (0, 0), (0, bucket(width) - width)
        return given._replace(tokens=np.pad(given.tokens, padding, constant_values=-1))
    return given


def _continuations_from_lists(name: str, lists: Sequence[TokenIds | None]) -> Continuations:
    rows = []
    for index, ids in enumerate(lists):
        if isinstance(ids, str):
            raise TypeError(f"{name}[{index}] must be token ids; got text, which needs encoding")
        is_list = isinstance(ids, Sized) or ids is None
        rows.append(setting(f"{name}[{index}]", () if ids is None else ids, int) if is_list else 0)
        if np.ndim(rows[-1]) != 1:
            raise TypeError(f"{name} must be {_CONTINUATION_FORMS}; {name}[{index}] is {ids!r:.80}")
    lengths = np.array([len(row) for row in rows], np.int32)
    width, arrays = bucket(int(lengths.max())), jnp if is_traced(rows) else np
    padded = [arrays.pad(row, (0, width - len(row))) for row in rows]
    return Continuations(arrays.stack(padded), lengths)
