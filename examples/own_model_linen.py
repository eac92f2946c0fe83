"""Adapts a Flax Linen model to jaxspec's model protocol, through its `attention_fn`."""

from collections.abc import Callable
from dataclasses import dataclass, field

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

import jaxspec as js
from jaxspec import PyTree
from jaxspec.testing import check_model

Layers = tuple[int, ...]

# The model, as it was written with no thought of jaxspec.


class Decoder(nn.Module):
    vocab_size: int = 32
    max_length: int = 64
    width: int = 16
    num_heads: int = 2
    num_layers: int = 2
    attention_fn: Callable[..., Array] = nn.dot_product_attention

    @nn.compact
    def __call__(self, tokens: Array, positions: Array | None = None) -> Array:
        positions = jnp.arange(tokens.shape[1]) if positions is None else positions
        x = nn.Embed(self.vocab_size, self.width, name="tokens")(tokens)
        x += nn.Embed(self.max_length, self.width, name="positions")(positions)
        for _ in range(self.num_layers):
            attention = nn.MultiHeadAttention(self.num_heads, attention_fn=self.attention_fn)
            x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocab_size, use_bias=False, name="head")(nn.LayerNorm(name="last")(x))


# The adapter: the same module and parameters, with `tree_attention` as its attention.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Adapter:
    params: PyTree
    module: Decoder = field(metadata={"static": True})
    vocab_size: int = field(metadata={"static": True})
    context_length: int = field(metadata={"static": True})
    eos = ()

    def init_cache(self, batch_size: int, capacity: int) -> js.KVCache:
        layers, heads, width = self.module.num_layers, self.module.num_heads, self.module.width
        return js.KVCache.empty(
            batch_size, capacity, num_layers=layers, num_kv_heads=heads, head_dim=width // heads
        )

    def forward(
        self, cache: js.KVCache, block: js.Block, pending: PyTree = None, *, layers: Layers = ()
    ) -> js.ModelOutput:
        if layers:
            raise ValueError(f"layers must be empty, as this adapter shows none; got {layers}")
        entries = []

        def attend(query: Array, key: Array, value: Array) -> Array:
            layer = len(entries)
            earlier = None if pending is None else pending[layer]
            heads, entry = js.tree_attention(query, key, value, cache.layer(layer), block, earlier)
            entries.append(entry)
            return heads

        captured: PyTree
        _, captured = self.module.clone(attention_fn=attend).apply(
            {"params": self.params}, block.tokens, block.positions, capture_intermediates=True
        )
        # The logits go unused, so XLA drops them, and `head` runs only where it is needed.
        return js.ModelOutput(captured["intermediates"]["last"]["__call__"][0], entries)

    def commit(self, cache: js.KVCache, pending: PyTree, nodes: Array, count: Array) -> js.KVCache:
        return cache.commit(pending, nodes, count)

    def embed(self, tokens: Array) -> Array:
        return self.params["tokens"]["embedding"][tokens]

    def head(self, hidden: Array) -> Array:
        return hidden @ self.params["head"]["kernel"]


def main() -> None:
    module = Decoder()
    variables = jax.jit(module.init)(jax.random.key(0), jnp.zeros((1, 1), jnp.int32))
    model = Adapter(variables["params"], module, module.vocab_size, module.max_length)
    errors = check_model(model, jax.jit(lambda tokens: module.apply(variables, tokens)))
    print(f"{len(errors)} checks passed; the largest error is {max(errors.values()):.1e}")
    print(js.generate(jax.random.key(1), model, [[1, 2, 3], [4]], max_new_tokens=8).to_lists())


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):  # A GPU would otherwise round to TF32.
        main()
