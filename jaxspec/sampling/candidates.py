"""Lists the kept tokens, best first."""

from typing import Any

from jaxtyping import Array

from jaxspec import ops
from jaxspec.core.checks import static_int
from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.ops import Candidates
from jaxspec.sampling.arguments import checked_rows


def sorted_candidates(
    logits: Any,
    params: Any = None,
    limit: Any = 64,
    *,
    vocab_size: Any = None,
    vocab_axis: Any = None,
    backend: str = "auto",
) -> Candidates:
    """The first `limit` kept tokens of each row in rank order, with their probabilities.

    Without filters, the logs of these are the top-N log-probs. `limit` is static, and may exceed
    the vocabulary. The probabilities carry no gradient.
    """
    logits, params, size = checked_rows(logits, params, vocab_size, backend, vocab_axis)
    limit = static_int("limit", limit, 1)
    return _sorted_candidates(
        logits, params, limit=limit, vocab_size=size, vocab_axis=vocab_axis, backend=backend
    )


@jit_on_mesh(["logits"], static_argnames=("limit", "vocab_size", "vocab_axis", "backend"))
def _sorted_candidates(logits: Array, params: SamplingParams, **options: Any) -> Candidates:
    return ops.run("select_sorted", logits, params, **options)
