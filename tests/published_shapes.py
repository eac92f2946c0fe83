"""The sizes of every supported family's published models, from their configs."""

from typing import NamedTuple

import jax
from flax import nnx

import jaxspec as js


class Shape(NamedTuple):
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # Of a model with experts: one expert's, or the shared one's.
    vocab_size: int
    other_products: tuple[tuple[int, int], ...] = ()  # Outputs and terms: routers, DeltaNet.

    def config(self, **options):
        """One dense layer of these sizes."""
        sizes = {"num_heads": self.heads, "num_kv_heads": self.kv_heads, "head_dim": self.head_dim}
        sizes |= {"width": self.width, "mlp_width": self.mlp_width, "vocab_size": self.vocab_size}
        return js.TransformerConfig(**{"context_length": 4096, "num_layers": 1} | sizes | options)

    def products(self):
        """The outputs and the terms of each of its products."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        into = queries + 2 * keys, queries, self.mlp_width, self.vocab_size
        back = (self.width, queries), (self.width, self.mlp_width)
        return {*((outputs, self.width) for outputs in into), *back, *self.other_products}


def _delta_net(width, value_heads, experts=0):
    values = 128 * value_heads
    router = [(experts, width), (1, width)] if experts else []
    return (2 * 2048 + 2 * values + 2 * value_heads, width), (width, values), *router


def _layer_inputs(width, layers):
    return (256 * layers, width), (256, width), (width, 256)


QWEN, QWEN_3_5, GEMMA = 151_936, 248_320, 262_144
SHAPES = {
    "GPT-2": Shape(768, 12, 12, 64, 3072, 50_257),
    "GPT-2 medium": Shape(1024, 16, 16, 64, 4096, 50_257),
    "GPT-2 large": Shape(1280, 20, 20, 64, 5120, 50_257),
    "GPT-2 XL": Shape(1600, 25, 25, 64, 6400, 50_257),
    "SmolLM2-135M": Shape(576, 9, 3, 64, 1536, 49_152),
    "SmolLM2-360M": Shape(960, 15, 5, 64, 2560, 49_152),
    "SmolLM2-1.7B": Shape(2048, 32, 32, 64, 8192, 49_152),
    "SmolLM3-3B": Shape(2048, 16, 4, 128, 11_008, 128_256),
    "Llama-2-7B": Shape(4096, 32, 32, 128, 11_008, 32_000),
    "Llama-2-13B": Shape(5120, 40, 40, 128, 13_824, 32_000),
    "Llama-2-70B": Shape(8192, 64, 8, 128, 28_672, 32_000),
    "Llama-3.2-1B": Shape(2048, 32, 8, 64, 8192, 128_256),
    "Llama-3.2-3B": Shape(3072, 24, 8, 128, 8192, 128_256),
    "Llama-3.1-8B": Shape(4096, 32, 8, 128, 14_336, 128_256),
    "Llama-3.1-70B": Shape(8192, 64, 8, 128, 28_672, 128_256),
    "Llama-3.1-405B": Shape(16_384, 128, 8, 128, 53_248, 128_256),
    "Mistral-7B": Shape(4096, 32, 8, 128, 14_336, 32_768),
    "Mistral-Nemo": Shape(5120, 32, 8, 128, 14_336, 131_072),
    "Mistral-Small-22B": Shape(6144, 48, 8, 128, 16_384, 32_768),
    "Mistral-Small-24B": Shape(5120, 32, 8, 128, 32_768, 131_072),
    "Mistral-Large": Shape(12_288, 96, 8, 128, 28_672, 32_768),
    "Ministral-8B": Shape(4096, 32, 8, 128, 12_288, 131_072),
    "Phi-3-mini": Shape(3072, 32, 32, 96, 8192, 32_064),
    "Phi-3-medium": Shape(5120, 40, 10, 128, 17_920, 32_064),
    "Phi-4-mini": Shape(3072, 24, 8, 128, 8192, 200_064),
    "Phi-4": Shape(5120, 40, 10, 128, 17_920, 100_352),
    "OLMo-2-1B": Shape(2048, 16, 16, 128, 8192, 100_352),
    "OLMo-2-7B": Shape(4096, 32, 32, 128, 11_008, 100_352),
    "OLMo-2-13B": Shape(5120, 40, 40, 128, 13_824, 100_352),
    "OLMo-2-32B": Shape(5120, 40, 8, 128, 27_648, 100_352),
    "OLMo-3-7B": Shape(4096, 32, 32, 128, 11_008, 100_278),
    "OLMo-3-32B": Shape(5120, 40, 8, 128, 27_648, 100_278),
    "Gemma-3-270M": Shape(640, 4, 1, 256, 2048, GEMMA),
    "Gemma-3-1B": Shape(1152, 4, 1, 256, 6912, GEMMA),
    "Gemma-3-4B": Shape(2560, 8, 4, 256, 10_240, 262_208),
    "Gemma-3-12B": Shape(3840, 16, 8, 256, 15_360, 262_208),
    "Gemma-3-27B": Shape(5376, 32, 16, 128, 21_504, 262_208),
    "Gemma-4-E2B": Shape(1536, 8, 1, 256, 6144, GEMMA, _layer_inputs(1536, 35)),
    "Gemma-4-E2B, global": Shape(1536, 8, 1, 512, 12_288, GEMMA),
    "Gemma-4-E4B": Shape(2560, 8, 2, 256, 10_240, GEMMA, _layer_inputs(2560, 42)),
    "Gemma-4-E4B, global": Shape(2560, 8, 2, 512, 10_240, GEMMA),
    "Gemma-4-12B": Shape(3840, 16, 8, 256, 15_360, GEMMA),
    "Gemma-4-12B, global": Shape(3840, 16, 1, 512, 15_360, GEMMA),
    "Gemma-4-26B-A4B": Shape(2816, 16, 8, 256, 2112, GEMMA, ((128, 2816),)),
    "Gemma-4-26B-A4B, global": Shape(2816, 16, 2, 512, 2112, GEMMA),
    "Gemma-4-31B": Shape(5376, 32, 16, 256, 21_504, GEMMA),
    "Gemma-4-31B, global": Shape(5376, 32, 4, 512, 21_504, GEMMA),
    "Qwen2.5-0.5B": Shape(896, 14, 2, 64, 4864, QWEN),
    "Qwen2.5-1.5B": Shape(1536, 12, 2, 128, 8960, QWEN),
    "Qwen2.5-3B": Shape(2048, 16, 2, 128, 11_008, QWEN),
    "Qwen2.5-7B": Shape(3584, 28, 4, 128, 18_944, 152_064),
    "Qwen2.5-14B": Shape(5120, 40, 8, 128, 13_824, 152_064),
    "Qwen2.5-32B": Shape(5120, 40, 8, 128, 27_648, 152_064),
    "Qwen2.5-72B": Shape(8192, 64, 8, 128, 29_568, 152_064),
    "Qwen3-0.6B": Shape(1024, 16, 8, 128, 3072, QWEN),
    "Qwen3-1.7B": Shape(2048, 16, 8, 128, 6144, QWEN),
    "Qwen3-4B": Shape(2560, 32, 8, 128, 9728, QWEN),
    "Qwen3-8B": Shape(4096, 32, 8, 128, 12_288, QWEN),
    "Qwen3-14B": Shape(5120, 40, 8, 128, 17_408, QWEN),
    "Qwen3-32B": Shape(5120, 64, 8, 128, 25_600, QWEN),
    "Qwen3-30B-A3B": Shape(2048, 32, 4, 128, 768, QWEN, ((128, 2048),)),
    "Qwen3-235B-A22B": Shape(4096, 64, 4, 128, 1536, QWEN, ((128, 4096),)),
    "Qwen3-Coder-480B": Shape(6144, 96, 8, 128, 2560, QWEN, ((160, 6144),)),
    "Qwen3-Next-80B": Shape(2048, 16, 2, 256, 512, QWEN, _delta_net(2048, 32, 512)),
    "Qwen3.5-0.8B": Shape(1024, 8, 2, 256, 3584, QWEN_3_5, _delta_net(1024, 16)),
    "Qwen3.5-2B": Shape(2048, 8, 2, 256, 6144, QWEN_3_5, _delta_net(2048, 16)),
    "Qwen3.5-4B": Shape(2560, 16, 4, 256, 9216, QWEN_3_5, _delta_net(2560, 32)),
    "Qwen3.5-9B": Shape(4096, 16, 4, 256, 12_288, QWEN_3_5, _delta_net(4096, 32)),
    "Qwen3.5-27B": Shape(5120, 24, 4, 256, 17_408, QWEN_3_5, _delta_net(5120, 48)),
    "Qwen3.5-35B-A3B": Shape(2048, 16, 2, 256, 512, QWEN_3_5, _delta_net(2048, 32, 256)),
    "Qwen3.5-122B-A10B": Shape(3072, 32, 2, 256, 1024, QWEN_3_5, _delta_net(3072, 64, 256)),
    "Qwen3.5-397B-A17B": Shape(4096, 32, 2, 256, 1024, QWEN_3_5, _delta_net(4096, 64, 512)),
    "gpt-oss-20b": Shape(2880, 64, 8, 64, 2880, 201_088, ((32, 2880),)),
    "gpt-oss-120b": Shape(2880, 64, 8, 64, 2880, 201_088, ((128, 2880),)),
}

EXPERTS = {
    "Qwen3-30B-A3B": js.ExpertsConfig(num_experts=128, num_chosen=8, width=768),
    "Qwen3-235B-A22B": js.ExpertsConfig(num_experts=128, num_chosen=8, width=1536),
    "Qwen3-Coder-480B": js.ExpertsConfig(num_experts=160, num_chosen=8, width=2560),
    "Qwen3-Next-80B": js.ExpertsConfig(num_experts=512, num_chosen=10, width=512, shared_width=512),
    "Qwen3.5-35B-A3B": js.ExpertsConfig(num_experts=256, num_chosen=8, width=512, shared_width=512),
    "gpt-oss-20b": js.ExpertsConfig(num_experts=32, num_chosen=4, width=2880, clamp=7.0),
    "gpt-oss-120b": js.ExpertsConfig(num_experts=128, num_chosen=4, width=2880, clamp=7.0),
    "Gemma-4-26B-A4B": js.ExpertsConfig(
        num_experts=128, num_chosen=8, width=704, shared_width=2112, normed_branches=True
    ),
}
DELTA_NET = js.DeltaNetConfig(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128)


def traced_round(config, batch, nodes):
    """A bfloat16 model's forward pass, head and commit, traced without its weights."""

    def run(model, cache, block):
        output = model.forward(cache, block)
        counts = block.positions[:, 0]
        return model.head(output.hidden), model.commit(cache, output.pending, block.tokens, counts)

    model = nnx.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0), dtype="bfloat16"))
    cache = jax.eval_shape(lambda model: model.init_cache(batch, 256), model)
    ids = jax.ShapeDtypeStruct((batch, nodes), "int32")
    block = js.Block(ids, ids, jax.ShapeDtypeStruct((batch, nodes, nodes), bool))
    return jax.jit(run).trace(model, cache, block)
