"""A model's end-of-sequence ids, in the forms that configs and users give them."""

from typing import Any

import numpy as np

from jaxspec.core.checks import static_int


def as_eos(eos: Any, vocab_size: int) -> tuple[int, ...]:
    """The distinct ids in `eos`, which is None, one id or several."""
    ids = [] if eos is None else np.ravel(eos).tolist()
    return tuple(dict.fromkeys(static_int("eos", token, 0, vocab_size - 1) for token in ids))
