"""A model's end-of-sequence ids, in the forms that configs and users give them."""

import numpy as np

from jaxspec.core.checks import static_int
from jaxspec.core.types import IntLike, TokenIds


def as_eos(eos: IntLike | TokenIds | None, vocab_size: int) -> tuple[int, ...]:
    """The distinct ids in `eos`, which is None, one id or several."""
    ids = [] if eos is None else np.ravel(np.asarray(eos)).tolist()
    return tuple(dict.fromkeys(static_int("eos", token, 0, vocab_size - 1) for token in ids))
