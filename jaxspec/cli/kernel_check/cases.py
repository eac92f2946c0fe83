"""The steps that `jaxspec check` runs: a call of each public function that has kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.cli.kernel_check.rows import NODES, Rows
from jaxspec.core.model import Block
from jaxspec.core.params import SamplingParams
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import PyTree
from jaxspec.models.caches.kv_cache import KVCache, LayerCache, PendingKV
from jaxspec.models.network.attention import tree_attention
from jaxspec.models.network.products import linear, rms_norm
from jaxspec.sampling import mask_logits, sample, sorted_candidates, token_logprobs
from jaxspec.speculation.accept import accept_drafts
from jaxspec.speculation.verifiers import verify_block, verify_rejection

_TREE = np.array([-1, 0, 0, 1, 1], np.int32)
_CHAIN = np.arange(-1, NODES - 1, dtype=np.int32)


class Turn(NamedTuple):
    """The arguments that change from one call of a step to the next."""

    key: Array
    params: SamplingParams


@dataclass(frozen=True)
class Case:
    """A step to check, called as `step(call, *arrays, backend=...)`.

    Attributes:
        tolerance: How far the backends' floats may differ; None for a step that draws, since one
            key gives them different tokens.
    """

    name: str
    step: Callable[..., PyTree]
    arrays: tuple[PyTree, ...]
    tolerance: float | None = None


def cases(rows: Rows) -> list[Case]:
    """Every case, with their arrays on the device."""
    logits, draft_logits = jnp.asarray(rows.logits), jnp.asarray(rows.draft_logits[:, :-1])
    first, batch_size = jnp.asarray(rows.logits[:, 0]), len(logits)

    def drafted(parents: np.ndarray, depth: int) -> DraftTree:
        shape = jnp.asarray(np.tile(parents, (batch_size, 1))), jnp.full(batch_size, NODES)
        tokens, params = jnp.asarray(rows.likely_tokens(parents)), rows.usual_params()
        return DraftTree(tokens, *shape, depth, draft_logits, params, is_chain=parents is _CHAIN)

    chain, tree = drafted(_CHAIN, NODES - 1), drafted(_TREE, 2)
    return [
        Case("sample", _sample, (first,)),
        Case("sample, with log-probs", _sample_with_logprobs, (first,)),
        Case("mask_logits", _mask, (first,), tolerance=0),
        Case("token_logprobs", _score, (first, chain.tokens[:, 1]), tolerance=1e-4),
        Case("sorted_candidates", _sort, (first,), tolerance=1e-4),
        Case("accept_drafts", _accept, (chain, logits)),
        Case("verify_block", _verify_block, (chain, logits)),
        Case("verify_rejection, on a tree", _verify_rejection, (tree, logits)),
        *_model_cases(tree),
    ]


def _model_cases(tree: DraftTree) -> list[Case]:
    rng, batch_size = np.random.default_rng(0), len(tree.tokens)

    def normal(*shape: int) -> Array:
        values = rng.standard_normal((batch_size, *shape, 128), np.float32)
        return jnp.asarray(values.astype(jnp.bfloat16))

    def lengths(most: int) -> Array:
        return jnp.asarray(rng.integers(0, most + 1, batch_size, np.int32))

    query, own = normal(NODES, 8), PendingKV(normal(NODES, 2), normal(NODES, 2))
    layer = LayerCache(normal(2, 1024), normal(2, 1024), lengths(1024))
    block = jax.jit(lambda tree: Block(tree.tokens, tree.depths, tree.mask))(tree)
    stored = [tuple(normal(2, 64) for _ in range(4)) for _ in range(2)]
    cache = KVCache(stored[0], stored[1], lengths(64), (None,) * 4)
    path = jnp.asarray(np.tile(np.array([0, 1, 4], np.int32), (batch_size, 1)))
    hidden = query.reshape(batch_size, NODES, -1)
    weight = jnp.asarray((rng.standard_normal((2048, 1024)) / 32).astype(jnp.bfloat16))
    return [
        Case("rms_norm", _normalise, (hidden, hidden[0, 0] / 4), tolerance=2**-5),
        Case("linear", _multiply, (hidden, weight), tolerance=1e-3),
        Case("tree_attention", _attend, (query, own, layer, block), tolerance=2**-5),
        Case("KVCache.commit", _commit, (cache, own, path, lengths(3)), tolerance=0),
    ]


def _sample(call: Turn, logits: Array, *, backend: str) -> PyTree:
    return sample(call.key, logits, call.params, backend=backend)


def _sample_with_logprobs(call: Turn, logits: Array, *, backend: str) -> PyTree:
    return sample(call.key, logits, call.params, logprobs=True, backend=backend)


def _mask(call: Turn, logits: Array, *, backend: str) -> PyTree:
    return mask_logits(logits, call.params, backend=backend)


def _score(call: Turn, logits: Array, tokens: Array, *, backend: str) -> PyTree:
    return token_logprobs(logits, tokens, call.params, backend=backend)


def _sort(call: Turn, logits: Array, *, backend: str) -> PyTree:
    return sorted_candidates(logits, call.params, backend=backend)


def _accept(call: Turn, chain: DraftTree, logits: Array, *, backend: str) -> PyTree:
    drafts = chain.tokens[:, 1:], chain.logits
    return accept_drafts(
        call.key, logits, *drafts, call.params, draft_params=chain.params, backend=backend
    )


def _verify_block(call: Turn, chain: DraftTree, logits: Array, *, backend: str) -> PyTree:
    return verify_block(call.key, chain, logits, call.params, backend=backend)


def _verify_rejection(call: Turn, tree: DraftTree, logits: Array, *, backend: str) -> PyTree:
    return verify_rejection(call.key, tree, logits, call.params, backend=backend)


def _normalise(_: Turn, inputs: Array, weight: Array, *, backend: str) -> PyTree:
    return rms_norm(inputs, weight, backend=backend)


def _multiply(_: Turn, inputs: Array, weight: Array, *, backend: str) -> PyTree:
    return linear(inputs, weight, activation="silu", gated=True, dtype="float32", backend=backend)


def _attend(
    _: Turn, query: Array, own: PendingKV, layer: LayerCache, block: Block, *, backend: str
) -> PyTree:
    return tree_attention(query, own.keys, own.values, layer, block, backend=backend)[0]


def _commit(
    _: Turn, cache: KVCache, own: PendingKV, path: Array, count: Array, *, backend: str
) -> PyTree:
    return cache.commit([own] * len(cache.keys), path, count, backend=backend)
