"""The steps that `jaxspec check` runs: a call of each function that has kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Block
from jaxspec.core.params import SamplingParams
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import Backend, PyTree
from jaxspec.models.caches.kv_cache import KVCache, LayerCache, PendingKV
from jaxspec.models.network.attention import tree_attention
from jaxspec.models.network.products import linear, rms_norm
from jaxspec.ops.backend import backend_scope, insisting
from jaxspec.ops.layers.delta_net import absorb, delta_net
from jaxspec.ops.layers.experts import grouped_linear, mix, route
from jaxspec.ops.layers.parts import Normalisation, Projection
from jaxspec.ops.layers.xla.delta_net import DeltaBacklog, DeltaNetInputs, DeltaNetWeights
from jaxspec.processors.constraint import Constraint
from jaxspec.sampling import mask_logits, sample, sorted_candidates, token_logprobs
from jaxspec.speculation.accept import accept_drafts
from jaxspec.speculation.verifiers import verify_block, verify_rejection
from jaxspec.text.tokenizer import ByteTokenizer

NODES = 5  # A root and four drafts.
FEWEST_TOKENS = 256
_SCHEMA = {"properties": {"a": True, "b": True}, "additionalProperties": False}
_ZIPF = 1.5  # Some sixty tokens then hold nine tenths of a row's mass.


class Setting(NamedTuple):
    """One row's parameters, and the lowest logit that they keep."""

    name: str
    floor: float
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class CheckedLogits:
    """Rows that all hold the same values, each at other ids.

    Attributes:
        logits: `[B, NODES, V]`.
        draft_logits: The same with the best two tokens swapped.
    """

    def __init__(self, batch_size: int, vocab_size: int, dtype: DTypeLike) -> None:
        rng = np.random.default_rng(0)
        values = (-_ZIPF * np.log(np.arange(1, vocab_size + 1))).astype(dtype)
        ranks = rng.permutation(vocab_size)
        self._ids, self._shifts = (
            np.argsort(ranks),
            rng.integers(0, vocab_size, (batch_size, NODES)),
        )

        def spread(row: np.ndarray) -> np.ndarray:
            return np.array([[np.roll(row, shift) for shift in each] for each in self._shifts])

        self.logits = spread(values[ranks])
        self.draft_logits = spread(values[np.where(ranks < 2, 1 - ranks, ranks)])
        self.settings = _settings(values.astype(np.float64))

    def likely_tokens(self, parents: np.ndarray) -> np.ndarray:
        """`[B, NODES]`: for each node, one of its parent's three best tokens. Siblings differ."""
        ranks = np.indices(self._shifts.shape).sum(axis=0) % 3
        tokens = (self._ids[ranks] + self._shifts[:, parents]) % len(self._ids)
        return tokens.astype(np.int32)

    def kinds(self, call: int | np.ndarray) -> np.ndarray:
        """Which of `settings` each row has. They rotate with each call, so every row gets all."""
        return np.add.outer(call, np.arange(len(self.logits))) % len(self.settings)

    def params(self, call: int) -> SamplingParams:
        return _as_params([self.settings[kind] for kind in self.kinds(call)])

    def usual_params(self) -> SamplingParams:
        """A top-p of about 0.9 in every row."""
        return _as_params(self.settings[:1] * len(self.logits))


def _settings(values: np.ndarray) -> list[Setting]:
    def top_p(count: int, temperature: float, top_k: int | None = None) -> float:
        """The top-p that falls halfway through the mass of the last of `count` tokens."""
        mass = np.cumsum(np.exp(values[:top_k] / temperature))
        return float(mass[count - 2 : count].mean() / mass[-1])

    many = min(1000, len(values) // 2)
    return [
        Setting("top-p", values[55], top_p=top_p(56, 1)),
        Setting("no filter", values[-1]),
        Setting("greedy", values[0], temperature=0),
        Setting("top-p on a flat row", values[many - 1], temperature=2, top_p=top_p(many, 2)),
        Setting("top-k", values[9], temperature=1.5, top_k=10),
        Setting("top-k and top-p", values[5], 0.8, top_k=100, top_p=top_p(6, 0.8, 100)),
        Setting("min-p", values[11], min_p=float(np.exp(values[11:13].mean()))),
    ]


def _as_params(settings: list[Setting]) -> SamplingParams:
    _, _, temperature, top_k, top_p, min_p = zip(*settings, strict=True)
    return SamplingParams(
        temperature=np.array(temperature, np.float32),
        top_k=np.array(top_k, np.int32),
        top_p=np.array(top_p, np.float32),
        min_p=np.array(min_p, np.float32),
    )


_TREE = np.array([-1, 0, 0, 1, 1], np.int32)
_CHAIN = np.arange(-1, NODES - 1, dtype=np.int32)


class CallArguments(NamedTuple):
    """The arguments that change from one call of a step to the next."""

    key: Array
    params: SamplingParams


@dataclass(frozen=True)
class KernelCase:
    """A step to check, called as `step(call, *arrays, backend=...)`.

    Attributes:
        tolerance: How far the backends' floats may differ; None for a step that draws, since one
            key gives them different tokens.
        by_row: How many of `arrays` have the batch first, if a row alone must get the same bits.
    """

    name: str
    step: Callable[..., PyTree]
    arrays: tuple[PyTree, ...]
    tolerance: float | None = None
    by_row: int = 0

    def last_row(self) -> tuple[PyTree, ...]:
        """The arrays for a batch of the last row alone."""
        rows = jax.tree.map(lambda array: array[-1:], self.arrays[: self.by_row])
        return *rows, *self.arrays[self.by_row :]


def cases(rows: CheckedLogits) -> list[KernelCase]:
    """Every case, with their arrays on the device."""
    logits, draft_logits = jnp.asarray(rows.logits), jnp.asarray(rows.draft_logits[:, :-1])
    first, batch_size = jnp.asarray(rows.logits[:, 0]), len(logits)

    def drafted(parents: np.ndarray, depth: int) -> DraftTree:
        shape = jnp.asarray(np.tile(parents, (batch_size, 1))), jnp.full(batch_size, NODES)
        tokens, params = jnp.asarray(rows.likely_tokens(parents)), rows.usual_params()
        return DraftTree(tokens, *shape, depth, draft_logits, params, is_chain=parents is _CHAIN)

    chain, tree = drafted(_CHAIN, NODES - 1), drafted(_TREE, 2)
    constraint = jax.device_put(Constraint.json(_SCHEMA, ByteTokenizer()))
    return [
        KernelCase("sample", _sample, (first,)),
        KernelCase("sample, with log-probs", _sample_with_logprobs, (first,)),
        KernelCase("mask_logits", _mask, (first,), tolerance=0),
        KernelCase("token_logprobs", _score, (first, chain.tokens[:, 1]), tolerance=1e-4),
        KernelCase("sorted_candidates", _sort, (first,), tolerance=1e-4),
        KernelCase("accept_drafts", _accept, (chain, logits)),
        KernelCase("verify_block", _verify_block, (chain, logits)),
        KernelCase("verify_rejection, on a tree", _verify_rejection, (tree, logits)),
        KernelCase("Constraint", _constrain, (constraint, logits), 0),
        *_model_cases(tree),
    ]


def _model_cases(tree: DraftTree) -> list[KernelCase]:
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
    scores = jnp.asarray(rng.standard_normal((batch_size, NODES, 8), np.float32))
    # One head, with two heads of values. Its channels, its gates and four scalars make 772.
    state = normal(1, 2, 128).astype(jnp.float32) / 4
    channels = normal(3, 4).reshape(batch_size, 3, 1, 512)
    recurrent = DeltaNetInputs(hidden[:, :, None, :772], channels, state, None, block.mask)
    norm = Normalisation(jnp.full(128, 0.25, jnp.bfloat16))
    weights = DeltaNetWeights(16 * weight[:512, :4], weight[0, :2], weight[1, :2], norm, "silu")
    return [
        KernelCase("rms_norm", _normalise, (hidden, hidden[0, 0] / 4), 2**-5, by_row=1),
        KernelCase("linear", _multiply, (hidden, weight), 1e-3, by_row=1),
        KernelCase("tree_attention", _attend, (query, own, layer, block), 2**-5, by_row=4),
        KernelCase("experts", _mix, (hidden, scores, weight.reshape(8, 256, -1)), 2**-4, by_row=2),
        KernelCase("Gated DeltaNet", _recur, (recurrent, path, lengths(3), weights), 2**-4, 3),
        KernelCase("KVCache.commit", _commit, (cache, own, path, lengths(3)), tolerance=0),
    ]


def _sample(call: CallArguments, logits: Array, *, backend: str) -> PyTree:
    return sample(call.key, logits, call.params, backend=backend)


def _sample_with_logprobs(call: CallArguments, logits: Array, *, backend: str) -> PyTree:
    return sample(call.key, logits, call.params, logprobs=True, backend=backend)


def _mask(call: CallArguments, logits: Array, *, backend: str) -> PyTree:
    return mask_logits(logits, call.params, backend=backend)


def _score(call: CallArguments, logits: Array, tokens: Array, *, backend: str) -> PyTree:
    return token_logprobs(logits, tokens, call.params, backend=backend)


def _sort(call: CallArguments, logits: Array, *, backend: str) -> PyTree:
    return sorted_candidates(logits, call.params, backend=backend)


def _accept(call: CallArguments, chain: DraftTree, logits: Array, *, backend: str) -> PyTree:
    drafts = chain.tokens[:, 1:], chain.logits
    return accept_drafts(
        call.key, logits, *drafts, call.params, draft_params=chain.params, backend=backend
    )


def _verify_block(call: CallArguments, chain: DraftTree, logits: Array, *, backend: str) -> PyTree:
    return verify_block(call.key, chain, logits, call.params, backend=backend)


def _verify_rejection(
    call: CallArguments, tree: DraftTree, logits: Array, *, backend: str
) -> PyTree:
    return verify_rejection(call.key, tree, logits, call.params, backend=backend)


def _normalise(_: CallArguments, inputs: Array, weight: Array, *, backend: str) -> PyTree:
    return rms_norm(inputs, weight, backend=backend)


def _multiply(_: CallArguments, inputs: Array, weight: Array, *, backend: str) -> PyTree:
    return linear(inputs, weight, activation="silu", gated=True, dtype="float32", backend=backend)


def _attend(
    _: CallArguments, query: Array, own: PendingKV, layer: LayerCache, block: Block, *, backend: str
) -> PyTree:
    return tree_attention(query, own.keys, own.values, layer, block, backend=backend)[0]


def _mix(
    _: CallArguments, inputs: Array, scores: Array, weight: Array, *, backend: Backend
) -> PyTree:
    shares, chosen = route(scores, count=2, renormalise=True, dtype=weight.dtype, backend=backend)
    experts = Projection(weight, activation="silu", gated=True)
    outputs = grouped_linear(inputs[..., None, :], chosen, experts, backend=backend)
    return mix([(shares / 4, outputs)], None, backend=backend)


def _recur(
    _: CallArguments,
    inputs: DeltaNetInputs,
    path: Array,
    count: Array,
    weights: DeltaNetWeights,
    *,
    backend: Backend,
) -> PyTree:
    outputs, writes = delta_net(inputs, weights, backend=backend)[:2]
    assert writes is not None
    backlog = DeltaBacklog(gather(writes, path), count)
    state = absorb(inputs.matrices, backlog, dtype=outputs.dtype, backend=backend)
    chain = delta_net(inputs._replace(mask=None, counts=count), weights, backend=backend)
    return outputs, state, chain.matrices


def _constrain(call: CallArguments, rule: Constraint, logits: Array, *, backend: str) -> PyTree:
    rows, _, vocab_size = logits.shape
    state = rule.init(Sequences.start([[1]] * rows, 1), Stop(0).broadcast(rows), vocab_size)
    text = np.frombuffer(b'{"b": [["x", 1]], "a": 1}', np.uint8).astype(np.int32)
    lengths = np.arange(rows * NODES).reshape(rows, NODES, 1) * 7 % (len(text) + 1)
    paths = jnp.where(np.arange(len(text)) < lengths, text, -1)
    with insisting() if backend == "pallas" else backend_scope("xla"):
        return rule.apply_to_tree(state, paths, logits.astype(jnp.float32), call.params)[0]


def _commit(
    _: CallArguments, cache: KVCache, own: PendingKV, path: Array, count: Array, *, backend: str
) -> PyTree:
    return cache.commit([own] * len(cache.keys), path, count, backend=backend)
