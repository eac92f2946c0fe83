"""Cuts a text into passages, and runs the frozen target over each of them once."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.checks import require, setting
from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.model import Block, Model, causal_inputs
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import AnyArray, PyTree, TokenIds
from jaxspec.training.config import TrainingConfig

HELD_OUT_SHARE = 10
_TOKENS_A_PASS = 1024


class Passages(NamedTuple):
    """Tokens `[P, T]`, and the target's hidden states `[P, T, D]` after each."""

    tokens: AnyArray
    hidden: AnyArray

    def windows(self, rows: np.ndarray, starts: np.ndarray, length: int) -> "Passages":
        """`length` tokens of each of `rows`, from `starts` on."""
        index = rows[:, None], starts[:, None] + np.arange(length)
        return Passages(self.tokens[index], self.hidden[index])


def read_passages(
    target: Model,
    tokens: TokenIds,
    held_out: TokenIds | None,
    length: int,
    config: TrainingConfig,
    progress: bool | None,
) -> tuple[Passages, Passages]:
    """Passages to train on, and others to measure on: by default, from the text's last tenth."""
    if held_out is None:
        passages = _cut("tokens", tokens, length, target.vocab_size, at_least=2)
        parts = np.split(passages, [-max(1, len(passages) // HELD_OUT_SHARE)])
    else:
        texts = {"tokens": tokens, "held_out": held_out}
        parts = [_cut(name, ids, length, target.vocab_size) for name, ids in texts.items()]
    random = np.random.default_rng(config.seed)
    wanted = min(config.max_tokens, config.steps * config.batch_tokens) // length
    train = random.permutation(parts[0])[: max(1, wanted)]
    rest = random.permutation(parts[1])[: max(1, wanted // HELD_OUT_SHARE)]
    hidden = _hidden_states(target, np.concatenate([train, rest]), progress)
    return Passages(train, hidden[: len(train)]), Passages(rest, hidden[len(train) :])


def _cut(
    name: str, tokens: TokenIds, length: int, vocab_size: int, at_least: int = 1
) -> np.ndarray:
    ids = as_ids(name, tokens)
    require(name, ids, lambda ids: (ids >= 0) & (ids < vocab_size), f"from 0 to {vocab_size - 1}")
    return as_passages(name, ids, length, at_least).astype(np.int32)


def as_ids(name: str, tokens: TokenIds) -> np.ndarray:
    """One sequence. An array of integers is not copied, so it may lie on disk."""
    if isinstance(tokens, str | bytes):
        raise TypeError(f"{name} must be token ids; got text, which a tokenizer must encode")
    if isinstance(tokens, list | tuple) and tokens and np.ndim(tokens[0]):
        raise ValueError(f"{name} must be one sequence of ids; got several. Join them end to end")
    is_ready = isinstance(tokens, np.ndarray) and tokens.dtype.kind in "iu"
    ids = np.asarray(tokens if is_ready else setting(name, tokens, int))
    if ids.ndim != 1:
        raise ValueError(f"{name} must be one sequence of ids; got shape {ids.shape}")
    return ids


def as_passages(name: str, tokens: TokenIds, length: int, at_least: int = 1) -> np.ndarray:
    """`[P, length]`, without what is left over."""
    ids = as_ids(name, tokens)
    if len(ids) < at_least * length:
        raise ValueError(
            f"{name} must hold at least {at_least * length} ids with passages of {length}; "
            f"got {len(ids)}. Give more text, or a smaller passage_length"
        )
    return ids[: len(ids) - len(ids) % length].reshape(-1, length)


def _hidden_states(target: Model, passages: np.ndarray, progress: bool | None) -> np.ndarray:
    size = min(len(passages), max(1, _TOKENS_A_PASS // passages.shape[1]))
    # Made outside `jit`, or XLA would spend seconds folding attention over a constant cache.
    cache, block = causal_inputs(target, jnp.asarray(passages[:size]))
    shape = jax.eval_shape(_run, target, cache, block)
    hidden = np.empty((len(passages), *shape.shape[1:]), shape.dtype)
    with progress_bar(progress)(desc="Reading", total=len(passages), unit="passage") as bar:
        for first in range(0, len(passages), size):
            start = min(first, len(passages) - size)  # The last batch overlaps, to keep its shape.
            rows = slice(start, start + size)
            hidden[rows] = _run(target, cache, replace(block, tokens=jnp.asarray(passages[rows])))
            bar.update(rows.stop - first)
    return hidden


@jit
def _run(target: Model, cache: PyTree, block: Block) -> Array:
    return target.forward(cache, block).hidden
