"""Chooses drafts from a drafter's logits: a sampled chain, or the best few tokens."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.drafter import DraftContext
from jaxspec.core.jax_utils.modes import scan
from jaxspec.core.jax_utils.rows import count_leading
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorChain
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import PyTree
from jaxspec.ops import backend_info
from jaxspec.ops.backend import runs_unsplit_on_kernels
from jaxspec.sampling import sample, sorted_candidates

T = TypeVar("T")

_UNROLLED = 16


class _Draft(NamedTuple):
    token: Int[Array, "..."]
    ok: Bool[Array, "..."]
    logits: Float[Array, "..."]
    params: SamplingParams


def sampled_chain(
    context: DraftContext,
    length: int,
    logits: Float[Array, "B V"],
    follow: Callable[[T, Array, Array], tuple[T, Array]],
    carry: T,
    *,
    is_quick: bool = False,
) -> tuple[DraftTree, T]:
    """Samples `length` drafts with the target's parameters and processors.

    Args:
        logits: The drafter's logits after the root.
        follow: Maps a carry, a draft `[B]` and its depth to a new carry and the logits after it.
        is_quick: Whether `follow` is so short that a loop's own launches would matter on a GPU.

    Returns:
        The chain, and the last carry.
    """

    def extend(last: tuple[Array, T, PyTree], depth: Array) -> tuple[PyTree, _Draft]:
        token, carry, processor_state = last
        carry, logits = follow(carry, token, depth)
        processor_state = context.processors.advance(processor_state, token)
        draft = _draw(context, processor_state, logits, depth + 1)
        return (draft.token, carry, processor_state), draft

    first = _draw(context, context.processor_state, logits, 1)
    start = first.token, carry, context.processor_state
    # Only on the kernels: XLA's draw takes too long to compile once for each depth.
    unrolls = is_quick and runs_unsplit_on_kernels(context.backend, logits, logits.shape[-1])
    depths = np.arange(1, length, dtype=np.int32)  # Unrolled, these are constants to fold.
    (_, carry, _), rest = scan(extend, start, depths, _UNROLLED if unrolls else 1)
    drafts = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]).swapaxes(0, 1), first, rest)
    # A drafter that fails ends its chain there, and the target carries on.
    num_drafts = count_leading(drafts.ok)
    drawn_from = None if context.matched else drafts.logits
    # Stacking parameters that no processor has changed would take four launches a draft.
    params = context.params if context.processors == ProcessorChain() else drafts.params
    params = params.broadcast(drafts.token.shape)
    tree = DraftTree.chain(context.root, drafts.token, num_drafts, logits=drawn_from, params=params)
    return tree, carry


def _draw(
    context: DraftContext, processor_state: PyTree, logits: Array, depth: int | Array
) -> _Draft:
    logits, params = context.processors.apply(processor_state, logits, context.params)
    key, position = context.address(node=depth, depth=depth)
    drawn = sample(key, logits, params, position=position, backend=context.backend)
    return _Draft(drawn.tokens, drawn.ok, logits, params)


def best_tokens(logits: Float[Array, "*R V"], count: int, backend: str) -> Int[Array, "*R C"]:
    """The `count` best tokens, the lower id first on a tie; -1 where no more are possible."""
    vocab_size = logits.shape[-1]
    # The kernel is much faster than `top_k`. In XLA, `sorted_candidates` is `top_k` and more work.
    if backend_info(backend, vocab_size=vocab_size).name == "pallas":
        return sorted_candidates(logits, limit=count, backend=backend).tokens
    values, tokens = jax.lax.top_k(logits.astype(jnp.float32), min(count, vocab_size))
    padding = [(0, 0)] * (tokens.ndim - 1) + [(0, count - tokens.shape[-1])]
    return jnp.pad(jnp.where(values > -jnp.inf, tokens, -1), padding, constant_values=-1)
