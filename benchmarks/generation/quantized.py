"""The size and the speed of a model in each format, on random weights.

    python -m benchmarks.generation.quantized --shape gpt-oss-120b --formats mxfp4

That one needs `XLA_PYTHON_CLIENT_MEM_FRACTION=0.92` on an 80 GB GPU, of which JAX takes only 75%.
"""

import argparse
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.clock import median_seconds
from benchmarks.generation.large_model import CONTEXT, PARAMS
from benchmarks.generation.timing import print_table, seconds_a_round
from benchmarks.rollouts import jobs
from jaxspec.checkpoints.weights import fill_weights
from jaxspec.models.network.quantized import holding_quantized
from jaxspec.ops.layers.quantized import MXFP4_GROUP, Quantized, Weight

FORMATS = "bfloat16", "int8", "fp8", "mxfp4"
_FP8_GROUP, _BFLOAT16 = 128, jnp.dtype("bfloat16")


def _gpt_oss(layers: int, experts: int) -> js.TransformerConfig:
    return js.TransformerConfig(
        vocab_size=201_088,
        context_length=131_072,
        width=2880,
        num_layers=layers,
        num_heads=64,
        num_kv_heads=8,
        head_dim=64,
        mlp_width=2880,
        tied_head=False,
        qkv_bias=True,
        attention_output_bias=True,
        mlp_bias=True,
        sink_logits=True,
        window=(128, None) * (layers // 2),
        mlps=[js.ExpertsConfig(num_experts=experts, num_chosen=4, width=2880, clamp=7.0)] * layers,
    )


_QWEN3 = jobs.SHAPES["Qwen3-4B"].transformer_config()
SHAPES = {
    "Qwen3-4B": lambda layers: dataclasses.replace(_QWEN3, num_layers=layers or 36),
    "gpt-oss-20b": lambda layers: _gpt_oss(layers or 24, 32),
    "gpt-oss-120b": lambda layers: _gpt_oss(layers or 36, 128),
}


@functools.partial(jax.jit, static_argnames=("shape", "kind"))
def _random_weight(key: jax.Array, shape: tuple[int, ...], kind: str) -> Weight:
    *rows, inputs = shape
    if kind == "mxfp4":
        exponents = jnp.full((*rows, inputs // MXFP4_GROUP), 120, jnp.uint8)
        values = jax.random.bits(key, (*rows, inputs // 2), jnp.uint8)
        return Quantized(values, exponents, _BFLOAT16, MXFP4_GROUP)
    normal = jax.random.normal(key, shape, _BFLOAT16)
    if kind == "fp8":
        scales = jnp.full((*rows, -(-inputs // _FP8_GROUP)), 0.02, jnp.float32)
        return Quantized(normal.astype(jnp.float8_e4m3fn), scales, _BFLOAT16, _FP8_GROUP)
    return 0.02 * normal if rows else jnp.ones_like(normal)


def random_model(config: js.TransformerConfig, published: str = "bfloat16") -> js.Transformer:
    """As `load_model` holds a checkpoint whose projections are FP8, or whose experts are MXFP4."""
    skeleton = jax.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0), dtype=_BFLOAT16))
    rngs = nnx.Rngs(0)

    def draw(name: str, leaf: jax.ShapeDtypeStruct) -> Weight:
        is_product = name.endswith(".weight") and "router" not in name
        is_narrow = is_product and leaf.ndim >= (3 if published == "mxfp4" else 2)
        weight = _random_weight(rngs(), leaf.shape, published if is_narrow else "bfloat16")
        return jax.block_until_ready(weight)

    return holding_quantized(fill_weights(skeleton, draw))


def measure(config: js.TransformerConfig, kind: str) -> list[str]:
    model, rounding = random_model(config, kind), "-"
    if kind == "int8":
        quantize = functools.partial(js.quantize, model, cache=True)
        rounding, model = f"{1e3 * median_seconds(quantize, 5):.1f}", quantize()
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=(1, CONTEXT))
    start = functools.partial(js.init, jax.random.key(0), model, prompt, PARAMS, max_new_tokens=512)
    return [
        kind,
        f"{sum(leaf.nbytes for leaf in jax.tree.leaves(model)) / 1e9:.1f}",
        f"{1e3 * seconds_a_round(start(), model, None):.2f}",
        f"{1e3 * median_seconds(start):.0f}",
        rounding,
        str(js.backend_info(model=model).bit_exact),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="A model's size and speed in each format.")
    parser.add_argument("--shape", choices=SHAPES, default="Qwen3-4B")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:3])
    parser.add_argument("--layers", type=int, help="fewer, for a quick run")
    args = parser.parse_args()
    config = SHAPES[args.shape](args.layers)
    header = ["Format", "GB", "ms a step", "ms to prefill", "ms to quantise", "Bit-exact"]
    rows = (measure(config, kind) for kind in args.formats)
    print_table(f"{args.shape}, {config.num_layers} layers", header, rows)
    if memory := jax.devices()[0].memory_stats():
        print(f"Peak memory: {memory['peak_bytes_in_use'] / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
