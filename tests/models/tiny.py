"""Small random transformers, and a float64 NumPy reference for them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxspec.checkpoints.weights import named_weights
from jaxspec.core.model import Block
from jaxspec.models.drafting.heads import MedusaHeads
from jaxspec.models.drafting.target_profile import TargetProfile
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig, DeltaNetConfig, ExpertsConfig
from jaxspec.models.network.transformer import Transformer

SIZES = {
    "vocab_size": 16,
    "context_length": 32,
    "width": 16,
    "num_layers": 2,
    "num_heads": 4,
    "num_kv_heads": 2,
    "mlp_width": 24,
}


def random_like(build, seed=0, dtype="float32"):
    """Its weights are large, so that every token of the context moves the logits."""
    rng = np.random.default_rng(seed)

    def fill(leaf):
        values = rng.normal(1.0 if leaf.ndim == 1 else 0.0, 0.3, leaf.shape)
        return jax.device_put(values.astype(jnp.dtype(dtype)))

    return jax.tree.map(fill, jax.eval_shape(build))


@functools.cache
def tiny_model(seed=0, dtype="float32", **changes):
    config = TransformerConfig(**SIZES | changes)
    return random_like(lambda: Transformer(config, rngs=nnx.Rngs(0)), seed, dtype)


@functools.cache
def random_heads(cls=MedusaHeads, seed=0):
    random = np.random.default_rng(seed)
    profile = TargetProfile.of(tiny_model())
    heads = jax.eval_shape(lambda: cls(profile, 3, 8, rngs=nnx.Rngs(0)))
    return jax.tree.map(lambda leaf: random.random(leaf.shape, np.float32), heads)


@jax.jit
def full_pass(model, tokens):
    return model(tokens)


@jax.jit
def extend(model, cache, tokens, count):
    """Runs a chain, commits its first `count` tokens, and returns the cache and the logits."""
    rows, size = tokens.shape
    nodes = jnp.broadcast_to(jnp.arange(size), (rows, size))
    causal = nodes[:, :, None] >= nodes[:, None]
    output = model.forward(cache, Block(tokens, cache.lengths[:, None] + nodes, causal))
    count = jnp.broadcast_to(count, (rows,))
    return model.commit(cache, output.pending, nodes, count), model.head(output.hidden)


def reference_logits(model, tokens):
    """A Llama-style pass over one sequence. Each query numbers the keys it sees from 0."""
    config = model.config
    weights = {name: np.asarray(w, np.float64) for name, w in named_weights(model).items()}
    sizes = (
        config.window if isinstance(config.window, tuple) else [config.window] * config.num_layers
    )
    half = config.head_dim // 2

    def norm(x, name):
        return weights[name] * x / np.sqrt((x**2).mean(-1, keepdims=True) + config.norm_eps)

    def rotate(x, position):
        turn = np.exp(1j * position * config.rope_theta ** (-np.arange(half) / half))
        return (x[..., :half] + 1j * x[..., half:]) * turn

    x = weights["embedding"][np.asarray(tokens)]
    for index, size in enumerate(sizes):
        layer = f"layers.{index}."
        qkv = norm(x, layer + "attention_norm.weight") @ weights[layer + "attention.qkv.weight"].T
        qkv = qkv.reshape(len(x), config.num_kv_heads, -1, config.head_dim)
        mixed = []
        for t in range(len(x)):
            seen = list(range(t + 1))
            if size and len(seen) > size:
                seen = seen[: config.sinks] + seen[config.sinks - size :]
            keys = np.stack([rotate(qkv[j, :, -2], rank) for rank, j in enumerate(seen)])
            query = rotate(qkv[t, :, :-2], len(seen) - 1)
            shares = np.exp(np.einsum("hgd,khd->hgk", query, keys.conj()).real / (2 * half) ** 0.5)
            shares /= shares.sum(-1, keepdims=True)
            mixed.append(np.einsum("hgk,khd->hgd", shares, qkv[seen, :, -1]).ravel())
        x = x + np.stack(mixed) @ weights[layer + "attention.output.weight"].T
        inner = norm(x, layer + "mlp_norm.weight") @ weights[layer + "mlp.up.weight"].T
        gate, value = inner[:, ::2], inner[:, 1::2]
        x = x + (gate / (1 + np.exp(-gate)) * value) @ weights[layer + "mlp.down.weight"].T
    return norm(x, "norm.weight") @ weights["embedding"].T


DELTA_NET = DeltaNetConfig(num_key_heads=2, num_value_heads=4, key_dim=4, value_dim=3, conv_size=3)
EXPERTS = ExpertsConfig(num_experts=4, num_chosen=2, width=6, shared_width=4)


@functools.cache
def tiny_hybrid(dtype="float32"):
    """A recurrent layer with experts, then gated attention with a partial rotation."""
    attention = AttentionConfig(num_kv_heads=2, head_dim=4, rope_scaling=(1, 0))
    layers = {"mixers": (DELTA_NET, attention), "mlps": (EXPERTS, 8)}
    model = tiny_model(dtype=dtype, context_length=256, attention_gate=True, **layers)
    model = jax.tree.map(lambda weight: weight, model)
    # From heads that remember everything to one that forgets at once.
    model.layers[0].delta_net.log_rate[...] = jax.device_put(np.array([-6, -3, 0, 4], model.dtype))
    return model
