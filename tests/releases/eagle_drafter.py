"""A drafter of your own, after EAGLE (arXiv 2401.15077), written with public names only.

One attention layer reads the target's hidden state at each token beside the next token's
embedding, and guesses the next hidden state. It keeps a cache of its own. Run this file to train
one for the toy target, which takes about a minute of CPU time.
"""

import argparse
import inspect
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxspec as js

NUM_HEADS, HEAD_DIM = 4, 16


class State(NamedTuple):
    cache: js.KVCache
    guess: jax.Array  # At the root's hidden state, which the target has not computed yet.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class EagleDrafter:
    weights: dict[str, jax.Array]
    max_depth: int = field(metadata={"static": True})

    @staticmethod
    def create(key: jax.Array, target: Any, length: int = 3) -> "EagleDrafter":
        """An untrained drafter, for a target whose hidden states are as wide as its embeddings."""
        width, inner = target.embed(jnp.zeros(1, jnp.int32)).shape[-1], NUM_HEADS * HEAD_DIM
        shapes = {
            "mix": (2 * width, width),
            "qkv": (width, 3 * inner),
            "output": (inner, width),
            "up": (width, width),
            "down": (width, width),
        }
        keys = dict(zip(shapes, jax.random.split(key, len(shapes)), strict=True))
        weights = {name: 0.02 * jax.random.normal(keys[name], shapes[name]) for name in shapes}
        return EagleDrafter(weights, length)

    def init(self, target: Any, sequences: js.Sequences) -> State:
        rows = len(sequences.tokens)
        guess = jnp.zeros((rows, len(self.weights["down"])))
        return State(empty_cache(rows, sequences.total_capacity), guess)

    def prefill(self, state: State, target: Any, seen: js.TargetPass) -> State:
        """Caches the true hidden states of the committed nodes, which form a chain."""
        rows = jnp.arange(len(seen.path))
        nodes = jnp.broadcast_to(jnp.arange(seen.path.shape[1]), seen.path.shape)
        # Nodes past the count may hold anything, even NaN.
        committed = (nodes < seen.count[:, None])[..., None]
        hidden = jnp.where(committed, seen.hidden[rows[:, None], seen.path], 0)
        guesses, own = self.run(target, state.cache, hidden, chain(state.cache, seen.next_tokens))
        guess = jnp.where(seen.count[:, None] > 0, guesses[rows, seen.count - 1], state.guess)
        return State(state.cache.commit([own], nodes, seen.count), guess)

    def propose(self, state: State, context: js.DraftContext) -> js.DraftTree:
        """Samples a chain. Its guesses stay pending: `update` caches the truth instead."""
        target, (rows, length) = context.target, (len(state.guess), self.max_depth)
        blank = jnp.zeros((rows, length, NUM_HEADS, HEAD_DIM))

        def draft(carry: Any, index: jax.Array) -> tuple[Any, Any]:
            guess, pending = carry
            logits = target.head(guess)[:, : target.vocab_size]
            key, position = context.address(node=index + 1, depth=index + 1)
            drawn = js.sample(
                key, logits, context.params, position=position, backend=context.backend
            )
            sees = jnp.append(jnp.arange(length) < index, True)
            block = js.Block(
                drawn.tokens[:, None],
                state.cache.lengths[:, None] + index,
                jnp.broadcast_to(sees, (rows, 1, length + 1)),
            )
            guesses, own = self.run(target, state.cache, guess[:, None], block, pending)
            pending = jax.tree.map(lambda old, new: old.at[:, index].set(new[:, 0]), pending, own)
            return (guesses[:, 0], pending), (drawn.tokens, drawn.ok, logits)

        start = (state.guess, js.PendingKV(blank, blank))
        _, drafts = jax.lax.scan(draft, start, jnp.arange(length))
        tokens, ok, logits = (array.swapaxes(0, 1) for array in drafts)
        # The logits allow rejection sampling, as the drafts were drawn from them.
        return js.DraftTree.chain(
            context.root,
            tokens,
            jnp.cumprod(ok, axis=1).sum(axis=1),
            logits=None if context.matched else logits,
        )

    def update(self, state: State, target: Any, tree: js.DraftTree, seen: js.TargetPass) -> State:
        return self.prefill(state, target, seen)

    def run(
        self, target: Any, cache: js.KVCache, hidden: Any, block: js.Block, pending: Any = None
    ) -> tuple[jax.Array, js.PendingKV]:
        """Guesses the hidden state at each of the block's tokens, from the one before it."""
        weights = self.weights
        x = jnp.concatenate([norm(hidden), norm(target.embed(block.tokens))], -1) @ weights["mix"]
        heads = (norm(x) @ weights["qkv"]).reshape(*x.shape[:2], 3 * NUM_HEADS, HEAD_DIM)
        query, key, value = jnp.split(heads, 3, axis=2)
        query, key = rotate(query, block.positions), rotate(key, block.positions)
        mixed, own = js.tree_attention(query, key, value, cache.layer(0), block, pending)
        x += mixed.reshape(*x.shape[:2], -1) @ weights["output"]
        return x + jax.nn.silu(norm(x) @ weights["up"]) @ weights["down"], own


def empty_cache(rows: int, capacity: int) -> js.KVCache:
    return js.KVCache.empty(rows, capacity, num_layers=1, num_kv_heads=NUM_HEADS, head_dim=HEAD_DIM)


def chain(cache: js.KVCache, tokens: jax.Array) -> js.Block:
    """`tokens`, one after the other, after those in `cache`."""
    nodes = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
    return js.Block(tokens, cache.lengths[:, None] + nodes, nodes[:, :, None] >= nodes[:, None])


def norm(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + 1e-6)


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    angles = positions[..., None, None] * 1e-4 ** jnp.linspace(0, 1, HEAD_DIM // 2)
    (a, b), cos, sin = jnp.split(x, 2, axis=-1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def train(drafter: EagleDrafter, target: Any, passages: jax.Array, steps: int) -> EagleDrafter:
    """Fits the guesses to the target's next hidden states, and to its next distributions."""
    optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, steps))
    cache = target.init_cache(len(passages), 0)
    states = jax.jit(type(target).forward)(target, cache, chain(cache, passages)).hidden

    def loss(weights: Any, target: Any, tokens: jax.Array, hidden: jax.Array) -> jax.Array:
        cache, student = empty_cache(len(tokens), 0), replace(drafter, weights=weights)
        guesses, _ = student.run(target, cache, hidden[:, :-1], chain(cache, tokens[:, 1:]))
        wanted = jax.nn.softmax(target.head(hidden[:, 1:]))
        surprise = optax.softmax_cross_entropy(target.head(guesses), wanted)
        return surprise.mean() + optax.huber_loss(guesses, hidden[:, 1:]).mean()

    @jax.jit
    def update(weights: Any, state: Any, *batch: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss)(weights, *batch), state)
        return optax.apply_updates(weights, updates), state

    weights, state = drafter.weights, optimizer.init(drafter.weights)
    for rows in np.random.default_rng(0).integers(len(passages), size=(steps, 8)):
        weights, state = update(weights, state, target, passages[rows], states[rows])
    return replace(drafter, weights=weights)


def main() -> None:
    target, _ = js.toy_pair()
    text = np.frombuffer(inspect.getsource(argparse).encode(), np.uint8)
    passages = jnp.asarray(text[: 2**15].reshape(-1, 64), jnp.int32)
    untrained = EagleDrafter.create(jax.random.key(0), target)
    trained = train(untrained, target, passages, steps=300)

    prompts = [list(b"def parse(self, text):\n"), list(b"The for statement is used to")]
    call = (jax.random.key(1), target, prompts, js.SamplingParams(temperature=0.7))
    plain = js.generate(*call, max_new_tokens=64)
    for name, drafter in {"untrained": untrained, "trained": trained}.items():
        out = js.generate(*call, max_new_tokens=64, drafter=drafter, verifier="match")
        assert out.to_lists() == plain.to_lists()
        print(f"{name}: {out.tokens_per_round:.2f} tokens a round, and the text of plain sampling")


if __name__ == "__main__":
    main()
