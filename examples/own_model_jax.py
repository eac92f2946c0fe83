"""Adapts a model in plain JAX, with learned positions, to jaxspec's model protocol."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from jaxspec.testing import check_model

VOCAB, WIDTH, HEADS, LAYERS, CONTEXT = 32, 16, 2, 2, 64
Weights = dict[str, jax.Array]


# The model, as it was written with no thought of jaxspec.


def init_weights(seed: int) -> Weights:
    shapes = {
        "tokens": (VOCAB, WIDTH),
        "positions": (CONTEXT, WIDTH),
        "qkv": (LAYERS, 3, WIDTH, HEADS, WIDTH // HEADS),
        "mix": (LAYERS, HEADS, WIDTH // HEADS, WIDTH),
        "mlp": (LAYERS, 2, WIDTH, WIDTH),
    }
    rng = np.random.default_rng(seed)
    return jax.device_put({name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()})


def before_attention(weights: Weights, layer: int, x: jax.Array) -> jax.Array:
    return jnp.einsum("btw,swhd->sbthd", jax.nn.standardize(x), weights["qkv"][layer])


def after_attention(weights: Weights, layer: int, x: jax.Array, heads: jax.Array) -> jax.Array:
    x += jnp.einsum("bthd,hdw->btw", heads, weights["mix"][layer])
    up, down = weights["mlp"][layer]
    return x + jax.nn.gelu(jax.nn.standardize(x) @ up) @ down


@jax.jit
def apply(weights: Weights, tokens: jax.Array) -> jax.Array:
    x = weights["tokens"][tokens] + weights["positions"][: tokens.shape[1]]
    for layer in range(LAYERS):
        query, key, value = before_attention(weights, layer, x)
        heads = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x = after_attention(weights, layer, x, heads)
    return x @ weights["tokens"].T


# The adapter: positions come from the block, and `tree_attention` replaces causal attention.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapter:
    weights: Weights

    vocab_size = VOCAB
    context_length = CONTEXT
    eos = ()

    def init_cache(self, batch_size: int, capacity: int) -> js.KVCache:
        return js.KVCache.empty(
            batch_size, capacity, num_layers=LAYERS, num_kv_heads=HEADS, head_dim=WIDTH // HEADS
        )

    def forward(
        self,
        cache: js.KVCache,
        block: js.Block,
        pending: js.PyTree = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> js.ModelOutput:
        x = self.embed(block.tokens) + self.weights["positions"][block.positions]
        states, entries = [], []
        for layer in range(LAYERS):
            query, key, value = before_attention(self.weights, layer, x)
            earlier = None if pending is None else pending[layer]
            heads, entry = js.tree_attention(query, key, value, cache.layer(layer), block, earlier)
            x = after_attention(self.weights, layer, x, heads)
            states.append(x)
            entries.append(entry)
        return js.ModelOutput(x, entries, tuple(states[layer] for layer in layers))

    def commit(
        self, cache: js.KVCache, pending: js.PyTree, nodes: jax.Array, count: jax.Array
    ) -> js.KVCache:
        return cache.commit(pending, nodes, count)

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.weights["tokens"][tokens]

    def head(self, hidden: jax.Array) -> jax.Array:
        return hidden @ self.weights["tokens"].T


def main() -> None:
    weights = init_weights(seed=0)
    model = Adapter(weights)
    errors = check_model(model, lambda tokens: apply(weights, tokens))
    print(f"{len(errors)} checks passed; the largest error is {max(errors.values()):.1e}")
    print(js.generate(jax.random.key(1), model, [[1, 2, 3], [4]], max_new_tokens=8).to_lists())


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):  # A GPU would otherwise round to TF32.
        main()
