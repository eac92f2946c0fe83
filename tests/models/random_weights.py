"""16-bit arrays and models for the kernels, and adapters for any model."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from jaxspec.models.lora import with_adapters
from jaxspec.models.network.lora import adapters_of
from jaxspec.ops.layers.quantized import Quantized


def normal(*shape, scale=1.0, dtype=jnp.bfloat16):
    rng = np.random.default_rng(shape)
    return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)


def assert_rows_close(got, wanted):
    """Each row on its own, within a few roundings to bfloat16."""
    error = np.linalg.norm(np.asarray(got, float) - wanted, axis=-1)
    assert np.all(error < 2**-6.5 * np.linalg.norm(wanted, axis=-1))


def small_config(vocab_size, width, num_heads, mlp_width, **options):
    sizes = {"vocab_size": vocab_size, "width": width, "num_heads": num_heads, "num_layers": 2}
    return js.TransformerConfig(context_length=2048, mlp_width=mlp_width, **sizes | options)


def random_model(config, dtype=jnp.bfloat16):
    """Every weight is random, norms and biases too."""
    shapes = nnx.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0), dtype=dtype))
    rng = np.random.default_rng(0)

    def draw(leaf):
        scale = leaf.shape[-1] ** -0.5 if leaf.ndim > 1 else 0.7
        return jax.device_put((scale * rng.standard_normal(leaf.shape, np.float32)).astype(dtype))

    return jax.tree.map(draw, shapes)


def random_lora(model, **options):
    """`model`, with adapters that change its logits, as after training."""
    shapes = jax.eval_shape(lambda: js.add_lora(jax.random.key(0), model, **options))
    rng = np.random.default_rng(1)

    def draw(leaf):
        return 0.5 * leaf.shape[-1] ** -0.5 * rng.standard_normal(leaf.shape, np.float32)

    return with_adapters(model, jax.tree.map(draw, adapters_of(shapes)))


STORED = "int8", "fp8 rows", "fp8 blocks", "mxfp4"


def narrow_weight(stored, shape, dtype=jnp.bfloat16):
    """Any finite codes of that format, with scales that keep a product's results near 1."""
    rng, (*rows, size) = np.random.default_rng(1), shape
    codes = rng.integers(256, size=(*rows, size // (1 + (stored == "mxfp4"))), dtype=np.uint8)
    group = {"fp8 blocks": 128, "mxfp4": 32}.get(stored)
    scales = rng.uniform(0.3, 2, (*rows, -(-size // (group or size)))) * size**-0.5
    if stored == "mxfp4":
        return Quantized(codes, np.uint8(np.log2(scales) + 126), jnp.dtype(dtype), group)
    if stored != "int8":
        codes = (codes - (codes % 128 == 127)).view(jnp.float8_e4m3fn)
    values = codes.view(np.int8) if stored == "int8" else codes
    return Quantized(values, np.float32(scales / 100), jnp.dtype(dtype), group)


def exact_weight(weight, adapter=None):
    """What a product applies, in float64."""
    weight = np.float64(
        jax.jit(Quantized.in_float32)(weight) if isinstance(weight, Quantized) else weight
    )
    return weight if adapter is None else weight + np.float64(adapter[1]) @ np.float64(adapter[0])
