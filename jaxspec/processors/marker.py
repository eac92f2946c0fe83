"""Follows a marker, such as `</think>`, through each row's tokens on the device."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.limits import bucket
from jaxspec.core.sequences import Sequences
from jaxspec.core.types import AnyArray
from jaxspec.core.words import IdTables, pad_table
from jaxspec.grammar.markers import marker_tables

_PROMPT_TAIL = 256  # How many of a prompt's last tokens are read. A power of two.


@pytree
@dataclass(frozen=True)
class Marker(IdTables):
    """The `marker_tables` of each row, stored backwards so that padding in front changes nothing.

    Attributes:
        size: The marker's length in bytes, and so the least progress of a text that ends with it.
    """

    moves: Int[AnyArray, "B C S"]
    classes: Int[AnyArray, "B V"]
    size: Int[AnyArray, " B"]

    @staticmethod
    def of(marker: bytes, texts: tuple[bytes, ...]) -> "Marker":
        """The tables of one row."""
        moves, classes = marker_tables(marker, texts)
        moves = pad_table(moves[None, ::-1, ::-1], [*map(bucket, moves.shape)])
        # The ids that the tokenizer lacks read one more entry.
        classes = pad_table(classes[None, ::-1], [len(classes) + 1])
        return Marker(moves, classes, np.array([len(marker)], np.int32))

    @staticmethod
    def absent() -> "Marker":
        """The tables of a row that has no marker, whose progress is always 0."""
        return Marker(
            np.zeros((1, 1, 1), np.int16), np.zeros((1, 1), np.int16), np.ones(1, np.int32)
        )

    def broadcast(self, batch_size: int) -> "Marker":
        """A copy with an entry for each row."""
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (batch_size, *x.shape[1:])), self)

    def read(
        self, progress: Int[Array, " B"], token: Int[Array, " B"]
    ) -> tuple[Int[Array, " B"], Bool[Array, " B"]]:
        """The progress after `token`, and whether the marker was completed on the way."""
        move = gather(self._moves_of(token), progress)
        return move // 2, move % 2 == 1

    def progress_of(self, sequences: Sequences) -> Int[Array, " B"]:
        """The progress at the end of each row. Neighbouring tokens' effects are joined in pairs."""
        effects = self._moves_of(sequences.last(_PROMPT_TAIL)) // 2
        while effects.shape[1] > 1:
            effects = jnp.take_along_axis(effects[:, 1::2], effects[:, ::2], axis=-1, mode="clip")
        return effects[:, 0, 0]

    def _moves_of(self, tokens: Int[Array, "B ..."]) -> Array:
        classes = gather(self.classes, self.classes.shape[1] - 1 - tokens)
        classes = jnp.where(tokens < 0, 0, jnp.maximum(classes, 0)).astype(jnp.int32)
        moves = gather(self.moves, self.moves.shape[1] - 1 - classes)
        return jnp.asarray(moves[..., ::-1], jnp.int32)
