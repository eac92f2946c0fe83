"""Tables of token ids: ragged lists, padded in front with -1 so that words line up at the end."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import concrete, require, setting
from jaxspec.core.limits import MAX_WORD_LENGTH, MAX_WORDS
from jaxspec.core.types import AnyArray

_MIN_TABLE_SIZE = 4


class IdTables:
    """Marks a pytree whose leaves may be padded in front with -1, on any axis but the first.

    The padding does not change their meaning, so rows with lists of different sizes can join one
    batch.
    """


def is_tables(node: object) -> bool:
    """Whether `node` is an `IdTables`."""
    return isinstance(node, IdTables)


def id_table(name: str, value: object, rank: int) -> AnyArray:
    """An int32 table with a leading axis of rows, of size 1 if all rows share `value`.

    Its other sizes are rounded up, so that lists of a new length rarely recompile.

    Args:
        name: The argument's name, for errors.
        value: A list of ids (`rank` 1) or of words (`rank` 2), or one such list a row. An array
            may stand for either, padded in front with -1.
        rank: See `value`.
    """
    is_array = isinstance(value, np.ndarray | jax.Array)
    depth = value.ndim if is_array else _nesting(value)
    if isinstance(value, list | tuple) and all(map(_is_empty_list, value)):
        depth = rank + 1 if value else rank
    if depth not in (rank, rank + 1):
        form = "ids" if rank == 1 else "words, each a list of ids"
        raise TypeError(f"{name} must be a list of {form}, or one such list a row; got {value!r}")
    if is_array:
        table = setting(name, value if depth > rank else value[None], int)
        require(name, table, lambda ids: ids >= -1, "token ids, or -1 as padding")
        _check_size(name, table.shape)
        if rank == 2:  # A word with padding at its end would never match.
            require(name, table, _is_padded_in_front, "padded with -1 only in front of each word")
    else:
        table = _pad_lists(name, value if depth > rank else [value], rank)
    if rank == 2 and not table.size:
        return table  # No words, so no work.
    return pad_table(
        table, [max(_MIN_TABLE_SIZE, 1 << (n - 1).bit_length()) for n in table.shape[1:]]
    )


def table_rows(name: str, table: AnyArray, batch_size: int) -> Int[Array, "B ..."]:
    """An `id_table` with one entry for each row."""
    if table.shape[0] not in (1, batch_size):
        raise ValueError(
            f"{name} must be one list for all rows or one a row, {batch_size}; "
            f"got {table.shape[0]} lists"
        )
    return jnp.broadcast_to(table, (batch_size, *table.shape[1:]))


def pad_table(table: AnyArray, sizes: Sequence[int]) -> AnyArray:
    """`table` with -1s in front, so that its axes after the first have these sizes."""
    widths = [(size - n, 0) for size, n in zip(sizes, table.shape[1:], strict=True)]
    pad = np.pad if isinstance(table, np.ndarray) else jnp.pad
    return pad(table, [(0, 0), *widths], constant_values=-1)


def check_ids(name: str, ids: object, vocab_size: int) -> None:
    """Raises if a concrete table names a token that the vocabulary lacks."""
    known = concrete(ids)
    if known is not None and known.size and known.max() >= vocab_size:
        raise ValueError(f"{name} must hold ids from 0 to {vocab_size - 1}; got {known.max()}")


def ends_with(recent: Int[Array, "B L"], words: Int[Array, "B W L"]) -> Bool[Array, "B W"]:
    """Whether each row's last tokens end with each of its words. All end with an empty word."""
    return jnp.all((words < 0) | (words == recent[:, None]), axis=-1)


def _is_padded_in_front(words: np.ndarray) -> np.ndarray:
    return (words >= 0) | ~np.logical_or.accumulate(words >= 0, axis=-1)


def _is_empty_list(value: object) -> bool:
    return isinstance(value, list | tuple) and not value


def _nesting(value: object) -> int:
    if isinstance(value, list | tuple | range):
        return 1 + max(map(_nesting, value), default=0)
    return getattr(value, "ndim", 0)


def _pad_lists(name: str, rows: Any, rank: int) -> np.ndarray:
    """The table of ragged lists, given one entry for each row."""
    lists, shape = {(): rows}, [len(rows)]
    for _ in range(rank):
        lists = {(*at, i): item for at, items in lists.items() for i, item in enumerate(items)}
        for item in lists.values():
            if not _nesting(item):
                raise TypeError(f"{name} must be nested evenly; got {item!r} in place of a list")
        shape.append(max(map(len, lists.values()), default=0))
        _check_size(name, shape)
    table = np.full(shape, -1, np.int32)
    for at, items in lists.items():
        ids = setting(name, items, int)
        require(name, ids, lambda ids: ids >= 0, "token ids, which are not negative")
        if rank == 2 and not len(ids):
            raise ValueError(f"{name} must hold words of at least one token; got an empty word")
        table[at][shape[-1] - len(ids) :] = ids
    return table


def _check_size(name: str, shape: Sequence[int]) -> None:
    limits = ((MAX_WORDS, "entries a row"), (MAX_WORD_LENGTH, "tokens a word"))
    for size, (limit, unit) in zip(shape[1:], limits, strict=False):
        if size > limit:
            raise ValueError(f"{name} must have at most {limit} {unit}; got {size}")
