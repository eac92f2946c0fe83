"""Reads prompts, and tokens that are to follow others, in each form that users give them."""

from collections.abc import Sequence, Sized
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxspec.core.checks import concrete, is_traced, require, setting, static_int
from jaxspec.core.limits import LONGER_CONTEXT, MAX_ROWS, MAX_TOKENS, bucket
from jaxspec.core.types import AnyArray, IntArrayLike, IntLike, Prompts, TokenIds

_FORMS = "a list of lists of token ids, an array [B, T], or a pair of such an array and lengths [B]"


def as_prompts(prompts: Prompts, capacity: IntLike | None = None) -> tuple[AnyArray, AnyArray]:
    """Int32 tokens `[B, capacity]`, padded at the end, and lengths `[B]`.

    `capacity` defaults to the longest prompt's bucket. What came from the host stays there.
    """
    if is_padded(prompts):
        tokens, lengths = _from_arrays(*prompts)
    elif is_matrix(prompts):
        tokens, lengths = _from_arrays(prompts, None)
    elif isinstance(prompts, list | tuple):
        tokens, lengths = _from_lists(prompts)
    else:
        shape = getattr(prompts, "shape", None)
        got = type(prompts).__name__ if shape is None else f"shape {shape}"
        raise TypeError(f"prompts must be {_FORMS}; got {got}")
    width = tokens.shape[1]
    if capacity is None:
        capacity = bucket(width)
    capacity = static_int("prompt_capacity", capacity, width, MAX_TOKENS)
    pad = np.pad if isinstance(tokens, np.ndarray) else jnp.pad
    return pad(tokens, ((0, 0), (0, capacity - width))), lengths


def as_token_rows(tokens: IntArrayLike, vocab_size: int, context_length: int | None) -> jax.Array:
    """The argument `tokens` of a model's full pass, checked."""
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers [B, T]; got {tokens.dtype}{[*tokens.shape]}")
    length = static_int("the length of tokens", tokens.shape[1], 1)
    if context_length is not None and length > context_length:
        raise ValueError(
            f"the length of tokens must be from 1 to {context_length}; got {length}. "
            f"{LONGER_CONTEXT}"
        )
    last = vocab_size - 1
    require("tokens", tokens, lambda ids: (ids >= 0) & (ids <= last), f"from 0 to {last}")
    return tokens


def check_prompt_ids(
    tokens: AnyArray, lengths: AnyArray, vocab_size: int | None, name: str = "prompts"
) -> None:
    """Raises if a concrete prompt has an id out of range. Padding may be anything."""
    if concrete(tokens) is None or concrete(lengths) is None:
        return
    ids = np.where(np.arange(tokens.shape[1]) < np.asarray(lengths)[:, None], tokens, 0)
    if vocab_size is None:
        require(name, ids, lambda ids: ids >= 0, "token ids, which are not negative")
    else:
        allowed = f"ids from 0 to {vocab_size - 1}"
        require(name, ids, lambda ids: (ids >= 0) & (ids < vocab_size), allowed)


def is_padded(prompts: object) -> TypeGuard[tuple[AnyArray, AnyArray]]:
    """Whether `prompts` is a pair of tokens `[B, T]` and their lengths."""
    return isinstance(prompts, tuple) and len(prompts) == 2 and is_matrix(prompts[0])


def is_matrix(value: object) -> TypeGuard[AnyArray]:
    """Whether `value` is an array with two axes."""
    return isinstance(value, np.ndarray | jax.Array) and value.ndim == 2


def _from_arrays(tokens: AnyArray, lengths: AnyArray | None) -> tuple[AnyArray, AnyArray]:
    _check_size(*tokens.shape)
    batch_size, width = tokens.shape
    tokens = setting("prompts", tokens, int)
    given = np.full(batch_size, width) if lengths is None else lengths
    sizes = setting("prompt lengths", given, int)
    if np.shape(sizes) != (batch_size,):
        raise ValueError(f"prompt lengths must have shape ({batch_size},); got {np.shape(sizes)}")
    require("prompt lengths", sizes, lambda n: (n >= 1) & (n <= width), f"from 1 to {width}")
    # Padding would hide a traced length that is too great. As 0 it still flags its row.
    return tokens, sizes * (sizes <= width).astype(np.int32)


def _from_lists(prompts: Sequence[TokenIds]) -> tuple[np.ndarray, np.ndarray]:
    for row, prompt in enumerate(prompts):
        if isinstance(prompt, str) or not isinstance(prompt, Sized):
            got = "text, which a tokenizer must encode" if isinstance(prompt, str) else repr(prompt)
            raise TypeError(f"prompts must be {_FORMS}; prompts[{row}] is {got}")
        if not len(prompt):
            raise ValueError(f"prompts must each have at least one token; prompts[{row}] is empty")
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    _check_size(len(prompts), int(lengths.max(initial=0)))
    tokens = np.zeros((len(prompts), lengths.max()), np.int32)
    for row, prompt in enumerate(prompts):
        # Searching a long list for traced values would take seconds.
        is_plain = isinstance(prompt, list) and {*map(type, prompt)} == {int}
        ids = concrete(setting(f"prompts[{row}]", np.array(prompt) if is_plain else prompt, int))
        if ids is None or ids.ndim != 1:
            got = "traced" if ids is None else f"of shape {ids.shape}"
            raise TypeError(f"prompts must be {_FORMS}; prompts[{row}] is {got}")
        tokens[row, : len(ids)] = ids
    return tokens, lengths


def _check_size(batch_size: int, width: int) -> None:
    if not 1 <= batch_size <= MAX_ROWS:
        raise ValueError(f"prompts must hold from 1 to {MAX_ROWS} prompts; got {batch_size}")
    if not 1 <= width <= MAX_TOKENS:
        raise ValueError(f"prompts must each have from 1 to {MAX_TOKENS} tokens; got {width}")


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
