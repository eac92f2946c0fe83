"""Lists the kept tokens, best first."""

from jaxspec import ops
from jaxspec.core.checks import static_int
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.core.types import Backend, FloatArrayLike, IntLike, VocabAxis
from jaxspec.ops import Candidates
from jaxspec.sampling.arguments import checked_rows


def sorted_candidates(
    logits: FloatArrayLike,
    params: SamplingParams | None = None,
    limit: IntLike = 64,
    *,
    vocab_size: IntLike | None = None,
    vocab_axis: VocabAxis = None,
    backend: Backend = "auto",
) -> Candidates:
    """The first `limit` kept tokens of each row in rank order, with their probabilities.

    Without filters, the logs of these are the top-N log-probs. `limit` is static, and may exceed
    the vocabulary. The probabilities carry no gradient.
    """
    rows = checked_rows(logits, params, vocab_size, backend, vocab_axis)
    return _select_sorted(rows, limit=static_int("limit", limit, 1))


_select_sorted = jit_on_mesh(["rows.logits"], static_argnames="limit")(ops.select_sorted)
