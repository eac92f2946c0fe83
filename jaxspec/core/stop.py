"""The tokens that end a sequence."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxspec.core.pytree import pytree
from jaxspec.core.words import IdTables, check_ids, id_table, table_rows


@pytree
@dataclass(frozen=True, eq=False)
class Stop(IdTables):
    """When a sequence ends, its length limit aside. The ids are traced.

    Attributes:
        eos: An id, a list of ids, or one list a row. None stands for the model's own, and `[]`
            for none. An EOS is stored, with its log-prob, but is not counted in `lengths`.
        words: A list of words, each a list of ids, or one such list a row. A word may begin in
            the prompt, and stays in the output.
    """

    eos: Any = None
    words: Any = ()

    def __post_init__(self) -> None:
        if self.eos is not None:
            is_one_id = not isinstance(self.eos, list | tuple | range) and np.ndim(self.eos) == 0
            vars(self)["eos"] = id_table("eos", [self.eos] if is_one_id else self.eos, 1)
        vars(self)["words"] = id_table("words", () if self.words is None else self.words, 2)

    def broadcast(self, batch_size: int) -> "Stop":
        """A copy with `eos` of shape `[B, E]` and `words` of shape `[B, W, L]`."""
        eos = id_table("eos", (), 1) if self.eos is None else self.eos
        return Stop(table_rows("eos", eos, batch_size), table_rows("words", self.words, batch_size))


def as_stop(stop: Any, eos: tuple[int, ...] = (), vocab_size: int | None = None) -> Stop:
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
