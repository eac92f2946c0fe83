"""A processor that adds a constant to each token's logit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.checks import require, setting
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.params import SamplingParams
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.types import FloatArrayLike, FloatLike, PyTree
from jaxspec.core.words import check_ids, id_table


@pytree
@dataclass(frozen=True, eq=False, init=False)
class LogitBias:
    """Adds a bias to the logits. A bias of `-inf` bans its token.

    Attributes:
        bias: An array `[V]` or `[B, V]`, a dict from id to bias, or a list of one dict a row.
    """

    bias: Array
    _ids: Array | None = field(default=None, init=False, repr=False)

    def __init__(
        self, bias: FloatArrayLike | Mapping[int, FloatLike] | Sequence[Mapping[int, FloatLike]]
    ) -> None:
        rows: PyTree = [bias] if isinstance(bias, Mapping) else bias
        vars(self)["_ids"] = None
        if isinstance(rows, list | tuple) and rows and all(isinstance(r, Mapping) for r in rows):
            ids = vars(self)["_ids"] = id_table("bias", [list(row) for row in rows], 1)
            rows = [[0.0] * (ids.shape[1] - len(row)) + list(row.values()) for row in rows]
        table = setting("bias", rows, float)
        if np.ndim(table) not in (1, 2):
            raise ValueError(f"bias must have shape [V] or [B, V]; got {np.shape(table)}")
        require("bias", table, lambda b: b < np.inf, "finite or -inf")
        vars(self)["bias"] = table[None] if table.ndim == 1 else table

    def check(self, vocab_size: int) -> None:
        if self._ids is not None:
            check_ids("bias", self._ids, vocab_size)
        elif self.bias.shape[1] != vocab_size:
            raise ValueError(
                f"bias must have one value a token, {vocab_size}; got {self.bias.shape[1]}"
            )

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int) -> Array:
        LogitBias.check(self, vocab_size)  # A subclass may use the name for something else.
        batch_size, bias = len(sequences.tokens), self.bias
        if len(bias) not in (1, batch_size):
            raise ValueError(f"bias must be shared or one a row, {batch_size}; got {len(bias)}")
        if self._ids is not None:
            zeros = jnp.zeros(vocab_size, jnp.float32)
            bias = jax.vmap(lambda ids, values: zeros.at[ids].add(values))(self._ids, bias)
        return jnp.broadcast_to(bias, (batch_size, vocab_size))

    def advance(self, state: Array, token: Array) -> Array:
        return state

    def apply(
        self, state: Array, logits: Array, params: SamplingParams
    ) -> tuple[Array, SamplingParams]:
        return jnp.where(state == -jnp.inf, -jnp.inf, logits + state), params
