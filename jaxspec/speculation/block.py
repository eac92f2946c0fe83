"""Block verification: a chain of sampled drafts, judged as a whole."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.core.keys import Role, draw_keys, uniform
from jaxspec.core.mesh import jit_on_mesh
from jaxspec.core.params import SamplingParams
from jaxspec.core.rows import gather
from jaxspec.core.tree import DraftTree
from jaxspec.core.verdict import Verdict
from jaxspec.ops import Vocabulary
from jaxspec.speculation.distributions import draw_last, is_valid, node_probs, prob_of, residual
from jaxspec.speculation.inputs import verifier_arguments
from jaxspec.speculation.match import verdict_at


def verify_block(
    key: Any,
    tree: Any,
    logits: Any,
    params: Any = None,
    *,
    position: Any = 0,
    vocab_axis: Any = None,
    backend: Any = "auto",
) -> Verdict:
    """Exact, and accepts at least as many drafts on average as `verify_rejection` does.

    A draft that would fail alone can be saved by likely ones after it (Sun et al., arXiv
    2403.10444). `tree` is a `DraftTree.chain`; the arguments are those of `verify_match`.
    """
    arguments = verifier_arguments(key, tree, logits, params, position, vocab_axis)
    if not tree.is_chain:
        raise ValueError(
            "verifier='block' is exact only for a chain of drafts, made by DraftTree.chain; "
            "got a tree. Use verifier='auto'"
        )
    return _verify_block(*arguments, vocab_axis, backend)


@jit_on_mesh(["logits"], static_argnames=("vocab_axis", "backend"))
def _verify_block(
    keys: Any,
    tree: DraftTree,
    logits: Float[Array, "B N V"],
    params: SamplingParams,
    position: Int[Array, " B"],
    vocab_axis: Any,
    backend: str,
) -> Verdict:
    vocab = Vocabulary(vocab_axis)
    vocab_size, nodes = vocab.width(logits), jnp.arange(logits.shape[1], dtype=jnp.int32)
    p, q = node_probs(tree, logits, params, vocab, backend)
    drafts = jnp.roll(tree.tokens, -1, axis=1)
    if tree.logits is None:
        q = (vocab.ids(p) == drafts[..., None]).astype(p.dtype)

    # The chain ends at its first unsound node, which flags the row only if the row gets there.
    drafted = nodes < tree.num_nodes[:, None] - 1
    sound_draft = (drafts >= 0) & (drafts < vocab_size) & is_valid(q, vocab)
    sound = is_valid(p, vocab) & (sound_draft | ~drafted)
    end = jnp.argmin(drafted & sound, axis=1)[:, None]
    q = jnp.where((nodes < end)[..., None], q, 0)

    weights = _prefix_weights(prob_of(p, drafts, vocab), prob_of(q, drafts, vocab))
    surplus = vocab.sum(jnp.maximum(weights[..., None] * p - q, 0))
    chances = jnp.where((nodes == end) | (weights == 1), weights, surplus / (surplus + 1 - weights))
    passes = uniform(draw_keys(keys, position, Role.ACCEPT, nodes[None])) < chances
    last = jnp.max(jnp.where(passes & (nodes <= end), nodes, 0), axis=1)

    rest = residual(gather(weights, last)[:, None] * gather(p, last), gather(q, last), vocab)
    drawn = draw_last(keys, position, last, vocab.fit(rest, vocab_size, 0), vocab, backend)
    return verdict_at(tree, last, drawn.tokens, gather(sound, last) & drawn.ok)


def _prefix_weights(p: Float[Array, "B N"], q: Float[Array, "B N"]) -> Float[Array, "B N"]:
    """The chance that the drafts up to each node are kept: a running `p / q`, capped at 1."""

    def extend(weight: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        offered = weight * step[0]
        return jnp.where(offered > 0, jnp.minimum(offered / step[1], 1), 0), weight

    return jax.lax.scan(extend, jnp.ones_like(p[:, 0]), (p.T, q.T), unroll=8)[1].T
