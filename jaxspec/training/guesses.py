"""What EAGLE-3 and block networks draft along a known text, beside what the target would draw."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.model import Block, Model, causal_block
from jaxspec.core.types import AnyArray
from jaxspec.models.caches.kv_cache import PendingKV
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.drafting.draft_network import EMBEDDING, DraftNetwork
from jaxspec.models.drafting.eagle import EagleNetwork
from jaxspec.models.whole_pass import whole_pass

T = TypeVar("T")

_MOST_ANCHORS = 512


class Text(NamedTuple):
    """Rows of ids, `[B, T]`. The distribution after a token is learnt where it `counts`."""

    tokens: AnyArray
    counts: AnyArray


class Lesson(NamedTuple):
    """A text, and the target's pass over it. Its logits are those of the network's own ids."""

    text: Text
    features: list[Array]
    logits: Float[Array, "B T U"]


class Guess(NamedTuple):
    """The drafts of one depth, at `N` places in each row."""

    wanted: Float[Array, "B N U"]  # The target's probabilities.
    logprobs: Float[Array, "B N U"]
    counts: Bool[Array, "B N"]
    confidence: Float[Array, "B N"] | None = None  # A logit.


def teach(target: Model, network: DraftNetwork, text: Text) -> Lesson:
    output = whole_pass(target, text.tokens, network.target_layers)
    states = dict(zip(network.target_layers, output.layers, strict=True))
    states[EMBEDDING] = target.embed(jnp.asarray(text.tokens))
    features = [states[layer].astype(network.dtype) for layer in network.features]
    logits = target.head(output.hidden)[..., : target.vocab_size].astype(jnp.float32)
    if (ids := network.vocabulary.ids) is not None:
        # Where the target's likeliest token cannot be drafted, the rest teach little.
        own = logits[..., ids]
        text, logits = text._replace(counts=text.counts & (own.max(-1) == logits.max(-1))), own
    return jax.lax.stop_gradient(Lesson(text, features, logits))


def unrolled(
    network: EagleNetwork, target: Model, lesson: Lesson, length: int, score: Callable[[Guess], T]
) -> list[T]:
    """The `score` of each of `length` steps, from every position. Each takes the last one's state.

    As in decoding, a step sees the first step's keys up to its own start, and then its own chain.
    """
    (tokens, counts), first = lesson.text, causal_block(lesson.text.tokens)
    cache = network.init_cache(len(tokens), 0)
    itself = jnp.broadcast_to(jnp.eye(tokens.shape[1], dtype=bool), first.mask.shape)

    @functools.partial(jax.checkpoint, static_argnums=0)  # Else each step keeps all its logits.
    def run(
        step: int, network: EagleNetwork, states: Array, earlier: list[tuple[PendingKV, ...]]
    ) -> tuple[Array, tuple[PendingKV, ...], T]:
        mask = jnp.concatenate([first.mask, *[itself] * step], axis=2)
        block = Block(_ahead(tokens, step + 1), first.positions + step, mask)
        pending = jax.tree.map(lambda *parts: jnp.hstack(parts), *earlier) if earlier else None
        states, entries = network(target, states, cache, block, pending)
        wanted = jax.nn.softmax(_ahead(lesson.logits, step + 1))
        logprobs = jax.nn.log_softmax(network.own_logits(target, states))
        return states, entries, score(Guess(wanted, logprobs, _ahead(counts, step + 1)))

    states, earlier, scores = network.read(lesson.features), [], []
    for step in range(length):
        states, entries, result = run(step, network, states, earlier)
        earlier, scores = [*earlier, entries], [*scores, result]
    return scores


def anchored(
    key: Array, network: BlockNetwork, target: Model, lesson: Lesson, score: Callable[[Guess], T]
) -> list[T]:
    """The `score` of each draft, in blocks at random roots. Each sees the text before its root."""
    tokens, counts = map(jnp.asarray, lesson.text)
    positions = causal_block(tokens).positions
    count = min(_MOST_ANCHORS, max(tokens.shape[1] // network.block_size, 1))
    _, anchors = jax.lax.top_k(jax.random.uniform(key, tokens.shape) + counts, count)
    context = network.read(lesson.features, positions)
    cache, roots = network.init_cache(len(tokens), 0), gather(tokens, anchors)
    states = network.blocks(target, cache, roots, anchors, context)

    @jax.checkpoint
    def run(network: BlockNetwork, states: Array, places: Array) -> T:
        before, logits, is_counted = gather((tokens, lesson.logits, counts), places)
        own = network.biased(network.unbiased(target, states), before)
        is_counted &= places < tokens.shape[1]
        confidence = network.confidence(states, before)
        return score(Guess(jax.nn.softmax(logits), jax.nn.log_softmax(own), is_counted, confidence))

    return [run(network, states[:, :, depth], anchors + depth) for depth in range(states.shape[2])]


def _ahead(values: AnyArray, count: int) -> Array:
    """Each row from its entry `count` on, and then zeros."""
    widths = [(0, 0), (0, count)] + [(0, 0)] * (values.ndim - 2)
    return jnp.pad(values, widths)[:, count:]
