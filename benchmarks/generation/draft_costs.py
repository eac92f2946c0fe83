"""`python -m benchmarks.generation.draft_costs`: a round of EAGLE-3 or DSpark, in plain steps.

The weights are random, in the shapes that are published for Qwen3-8B, so acceptance means nothing.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from benchmarks.generation.large_model import CONTEXT, PARAMS, SHAPES
from benchmarks.generation.timing import print_table, seconds_a_round
from jaxspec.models.drafting.draft_network import DraftVocabulary
from jaxspec.ops.layers.quantized import widened

TARGET = replace(
    SHAPES["Qwen3-0.6B"], width=4096, num_layers=36, num_heads=32, mlp_width=12_288, tied_head=False
)
DRAFTS, DRAFT_IDS, MARKOV_RANK = 7, 32_000, 256


def drafters(model: js.Transformer) -> dict[str, js.Drafter]:
    config, profile, rngs = model.config, js.TargetProfile.of(model), nnx.Rngs(1)
    one_layer = replace(config, num_layers=1, qk_norm=False)
    eagle = js.EagleNetwork(profile, one_layer, [1, 17, 32], rngs=rngs, dtype=model.dtype)
    head = widened(model.embedding[...])[:DRAFT_IDS]
    eagle.vocabulary = DraftVocabulary.of(np.arange(DRAFT_IDS), config.vocab_size, None, head)
    dspark = js.BlockNetwork(
        profile,
        replace(config, num_layers=5),
        [1, 9, 17, 25, 33],
        block_size=DRAFTS,
        mask_token=0,
        from_anchor=True,
        markov_rank=MARKOV_RANK,
        rngs=rngs,
        dtype=model.dtype,
    )
    return {"EAGLE-3": js.EagleDrafter(eagle, DRAFTS), "DSpark": js.BlockDrafter(dspark)}


def main() -> None:
    model = js.Transformer(TARGET, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    prompt = np.random.default_rng(0).integers(model.vocab_size, size=(1, CONTEXT))

    def seconds(drafter: js.Drafter | None) -> float:
        key = jax.random.key(0)
        state = js.init(key, model, prompt, PARAMS, max_new_tokens=1024, drafter=drafter)
        return seconds_a_round(state, model, drafter)

    rounds = {name: seconds(each) for name, each in ({"None": None} | drafters(model)).items()}
    rows = ([name, f"{1e3 * s:.2f}", f"{s / rounds['None']:.2f}"] for name, s in rounds.items())
    print_table(f"{DRAFTS} drafts at batch 1", ["Drafter", "ms a round", "Plain steps"], rows)


if __name__ == "__main__":
    main()
