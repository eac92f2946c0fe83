"""A processor that bans given sequences of tokens."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ban
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import IntArrayLike
from jaxspec.core.words import IdTables, check_ids, ends_with, id_table, table_rows


@pytree
@dataclass(frozen=True)
class _BadWordsState(IdTables):
    words: Int[Array, "B W L"]
    recent: Int[Array, "B L"]


@pytree
@dataclass(frozen=True, eq=False, init=False)
class BadWords:
    """Bans a word's last token wherever the sequence, prompt included, ends with its others.

    Attributes:
        words: A list of words, each a list of ids, or one such list a row.
    """

    words: Array

    def __init__(self, words: IntArrayLike) -> None:
        vars(self)["words"] = id_table("words", words, 2)

    def check(self, vocab_size: int) -> None:
        check_ids("BadWords.words", self.words, vocab_size)

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> _BadWordsState:
        words = table_rows("BadWords.words", self.words, len(sequences.tokens))
        return _BadWordsState(words, sequences.last(words.shape[-1]))

    def advance(self, state: _BadWordsState, token: Array) -> _BadWordsState:
        return replace(state, recent=jnp.column_stack([state.recent, token])[:, 1:])

    def apply(
        self, state: _BadWordsState, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        if not state.words.size:
            return logits, params
        begun = ends_with(state.recent[:, 1:], state.words[..., :-1])
        return ban(logits, state.words[..., -1], begun), params
