"""The tokens that end a sequence, and the `FinishReason` that they give it."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxspec.core.checks import static_int
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.sequences import FinishReason
from jaxspec.core.types import IntArrayLike, IntLike, TokenIds
from jaxspec.core.words import IdTables, check_ids, id_table, table_rows


@pytree
@dataclass(frozen=True, eq=False, init=False)
class Stop(IdTables):
    """When a sequence ends, its length limit aside. The ids are traced.

    Attributes:
        eos: An id, a list of ids, or one list a row. None stands for the model's own, and `[]`
            for none. An EOS is stored, with its log-prob, but is not counted in `lengths`.
        words: A list of words, each a list of ids, or one such list a row. A word may begin in
            the prompt, and stays in the output.
    """

    eos: Array  # A call replaces None by the model's ids, so processors always get a table.
    words: Array

    def __init__(
        self, eos: IntLike | IntArrayLike | None = None, words: IntArrayLike | None = ()
    ) -> None:
        is_one_id = not isinstance(eos, list | tuple | range) and np.ndim(eos) == 0  # pyright: ignore[reportArgumentType]
        vars(self)["eos"] = None if eos is None else id_table("eos", [eos] if is_one_id else eos, 1)
        vars(self)["words"] = id_table("words", () if words is None else words, 2)

    def broadcast(self, batch_size: int) -> "Stop":
        """A copy with `eos` of shape `[B, E]` and `words` of shape `[B, W, L]`."""
        eos = id_table("eos", (), 1) if self.eos is None else self.eos
        return Stop(table_rows("eos", eos, batch_size), table_rows("words", self.words, batch_size))


def as_stop(stop: Stop | None, eos: tuple[int, ...] = (), vocab_size: int | None = None) -> Stop:
    """The argument `stop`, checked, with the model's `eos` unless it gives its own."""
    if stop is None:
        return Stop(eos)
    if not isinstance(stop, Stop):
        raise TypeError(f"stop must be a Stop or None; got {type(stop).__name__}")
    if vocab_size is not None:
        if stop.eos is not None:
            check_ids("stop.eos", stop.eos, vocab_size)
        check_ids("stop.words", stop.words, vocab_size)
    return Stop(eos, stop.words) if stop.eos is None else stop


def finish_reasons(
    stop: Stop,
    tokens: Int[Array, "B M"],
    *,
    ends_word: Bool[Array, "B M"],
    at_limit: Bool[Array, "B #M"],
    invalid: Bool[Array, "B M"] | bool = False,
) -> Int[Array, "B M"]:
    """The `FinishReason` that each of `tokens` would give its row.

    If several hold, it is the first of `INVALID`, `EOS`, `STOP_WORD` and `LENGTH`.
    """
    eos = stop.broadcast(len(tokens)).eos
    events = {
        FinishReason.INVALID: invalid,
        FinishReason.EOS: jnp.any(tokens[..., None] == eos[:, None], axis=-1),
        FinishReason.STOP_WORD: ends_word,
        FinishReason.LENGTH: at_limit,
    }
    conditions = jnp.broadcast_arrays(*events.values())
    return jnp.select(conditions, [jnp.int32(reason) for reason in events])


def as_eos(eos: IntLike | TokenIds | None, vocab_size: int) -> tuple[int, ...]:
    """The distinct ids in `eos`, which is None, one id or several."""
    ids = [] if eos is None else np.ravel(np.asarray(eos)).tolist()
    return tuple(dict.fromkeys(static_int("eos", token, 0, vocab_size - 1) for token in ids))
