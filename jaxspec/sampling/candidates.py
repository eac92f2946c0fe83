"""Lists the kept tokens, best first."""

import functools
from typing import Any

import jax
from jaxtyping import Array

from jaxspec import ops
from jaxspec.core.checks import static_int
from jaxspec.core.params import SamplingParams
from jaxspec.ops import Candidates
from jaxspec.sampling.arguments import checked_rows


def sorted_candidates(
    logits: Any,
    params: Any = None,
    limit: Any = 64,
    *,
    vocab_size: Any = None,
    backend: str = "auto",
) -> Candidates:
    """The first `limit` kept tokens of each row in rank order, with their probabilities.

    Without filters, the logs of these are the top-N log-probs. `limit` is static, and may exceed
    the vocabulary. The probabilities carry no gradient.
    """
    logits, params, size = checked_rows(logits, params, vocab_size, backend)
    return _sorted_candidates(logits, params, static_int("limit", limit, 1), size, backend)


@functools.partial(jax.jit, static_argnames=("limit", "vocab_size", "backend"))
def _sorted_candidates(
    logits: Array, params: SamplingParams, limit: int, vocab_size: int, backend: str
) -> Candidates:
    return ops.run(
        "select_sorted", logits, params, vocab_size=vocab_size, limit=limit, backend=backend
    )
