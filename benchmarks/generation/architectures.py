"""`python -m benchmarks.generation.architectures`: experts and recurrent layers at batch 1."""

import argparse
import dataclasses
from collections.abc import Iterator
from statistics import fmean
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.generation.large_model import CONTEXT, DRAFTS, PARAMS
from benchmarks.generation.stand_ins import FreeDrafter
from benchmarks.generation.timing import print_table, seconds_a_round
from jaxspec.ops.layers.experts import route

_COUNTED_ROUNDS = 72
_GATED_ATTENTION = js.AttentionConfig(
    num_kv_heads=4, head_dim=256, rope_theta=1e7, rope_scaling=(1.0,) * 32 + (0.0,) * 96
)
_DELTA_NET = js.DeltaNetConfig(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128)
SHAPES = {
    "Qwen3-30B-A3B": js.TransformerConfig(
        vocab_size=151_936,
        context_length=40_960,
        width=2048,
        num_layers=24,  # Half of them, to leave room on one GPU.
        num_heads=32,
        num_kv_heads=4,
        head_dim=128,
        mlp_width=6144,
        tied_head=False,
        qk_norm=True,
        mlps=[js.ExpertsConfig(num_experts=128, num_chosen=8, width=768)] * 24,
    ),
    "Qwen3.5-9B": js.TransformerConfig(
        vocab_size=248_320,
        context_length=262_144,
        width=4096,
        num_layers=32,
        num_heads=16,
        mlp_width=12_288,
        tied_head=False,
        qk_norm=True,
        norm_offset=True,
        attention_gate=True,
        mixers=[_DELTA_NET, _DELTA_NET, _DELTA_NET, _GATED_ATTENTION] * 8,
    ),
}


def first_layers(config: js.TransformerConfig, count: int) -> js.TransformerConfig:
    mixers, mlps = (parts and parts[:count] for parts in (config.mixers, config.mlps))
    return dataclasses.replace(config, num_layers=count, mixers=mixers, mlps=mlps)


def bytes_read(model: js.Transformer, experts_a_layer: float) -> float:
    """The weights that a round reads: all but the embedding and the unchosen experts."""

    def size(tree: js.PyTree) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))

    idle = sum(
        size((each.up, each.down)) * (1 - experts_a_layer / each.settings.num_experts)
        for each in (layer.experts for layer in model.layers)
        if each is not None
    )
    return size(model) - size(model.embedding) - idle


def count_experts(state: js.DecodingState, model: js.Transformer, drafter: js.PyTree) -> float:
    """How many different experts a layer reads in a round, on average."""
    counts = []

    def counting(*args: js.PyTree, **options: js.PyTree) -> tuple[jax.Array, jax.Array]:
        shares, chosen = route(*args, **options)
        jax.debug.callback(lambda chosen: counts.append(len(np.unique(chosen))), chosen)
        return shares, chosen

    jax.clear_caches()  # The layers are traced with the counter, and then again without.
    with mock.patch("jaxspec.models.network.experts.route", counting):
        jax.block_until_ready(js.decode(state, model, drafter=drafter, max_rounds=_COUNTED_ROUNDS))
    jax.effects_barrier()
    jax.clear_caches()
    return fmean(counts)


def measure(name: str, config: js.TransformerConfig) -> Iterator[list[object]]:
    model = js.Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    prompt = np.random.default_rng(0).integers(config.vocab_size, size=(1, CONTEXT))
    for drafts, drafter in ((0, None), (DRAFTS, FreeDrafter(DRAFTS))):
        options = {"max_new_tokens": 512, "drafter": drafter}
        state = js.init(jax.random.key(0), model, prompt, PARAMS, **options)
        experts = count_experts(state, model, drafter) if config.mlps else 0
        seconds, size = seconds_a_round(state, model, drafter), bytes_read(model, experts)
        cells = f"{experts:.1f}", f"{size / 1e9:.2f}", f"{1e3 * seconds:.2f}"
        yield [
            f"{name}, {config.num_layers} layers",
            drafts,
            *cells,
            f"{size / seconds / 1e12:.2f}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: both")
    parser.add_argument("--layers", type=int, help="fewer, for a quick run")
    args = parser.parse_args()
    configs = {
        name: first_layers(SHAPES[name], args.layers or SHAPES[name].num_layers)
        for name in args.shape or SHAPES
    }
    header = ["Shape", "Drafts", "Experts a layer", "GB read", "ms a round", "TB/s"]
    rows = (row for name, config in configs.items() for row in measure(name, config))
    print_table("Random bfloat16 weights", header, rows)


if __name__ == "__main__":
    main()
