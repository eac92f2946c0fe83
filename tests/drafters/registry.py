"""Every drafter, made for one small target. A new drafter joins `DRAFTERS`."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from tests.decoding.cases import Case
from tests.models.tiny import random_like
from tests.tables import VOCAB, StatelessDrafter, noisy_copy, random_model

BATCH, LARGE_BATCH, CAPACITY, PROMPT_CAPACITY = 80, 2048, 16, 8
TARGET = random_model(3)
DRAFT = noisy_copy(TARGET, 1.0)

# Some prompts are shorter than any n-gram, and some take several chunks of prefill.
PROMPTS = [(1,), (4, 0), (2, 2, 2), (0, 1, 2, 0, 1), (3, 1, 4, 1, 0, 2, 3, 1)]
CONTROLS = [{}, {"frequency": 0.4, "repetition": 1.3}, {"eos": (3,)}, {"max_new_tokens": 2}]
GREEDY = [
    Case(**{"prompt": prompt, "max_new_tokens": CAPACITY} | controls)
    for prompt in PROMPTS
    for controls in CONTROLS
]
SAMPLED = [Case(**vars(case) | {"temperature": 0.8, "top_p": 0.9}) for case in GREEDY]
MIXED = GREEDY + SAMPLED


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SiblingDrafter(StatelessDrafter):
    """Draws two children of the root without replacement, and the same again under the first."""

    logits: Any
    max_depth = 2

    def propose(self, state, context):
        def two_after(parent, node):
            keys, _ = context.address(node, depth=1)
            noise = jax.vmap(lambda key: jax.random.gumbel(key, (VOCAB,)))(keys)
            return jax.lax.top_k(self.logits[parent] + noise, 2)[1]

        first = two_after(context.root, 1)
        tokens = jnp.column_stack([context.root, first, two_after(first[:, 0], 3)])
        parents = jnp.broadcast_to(jnp.array([-1, 0, 0, 1, 1]), tokens.shape)
        drawn_from = self.logits[tokens[:, :2]], js.SamplingParams()
        return js.DraftTree(tokens, parents, jnp.full(len(tokens), 5), 2, *drawn_from)


def by_row(*values):
    return np.resize(values, BATCH)


def fresh(heads):
    return heads(TARGET, rngs=nnx.Rngs(0))


def network(cls, *args, **options):
    sizes = {"context_length": 32, "num_layers": 1, "num_heads": 1, "head_dim": 2, "mlp_width": 4}
    config, profile = (
        js.TransformerConfig(vocab_size=VOCAB, width=VOCAB, **sizes),
        js.TargetProfile.of(TARGET),
    )
    return random_like(lambda: cls(profile, config, *args, **options, rngs=nnx.Rngs(0)))


DRAFTERS = {
    "model": lambda: js.ModelDrafter(DRAFT, length=3),
    "ngram": lambda: js.NgramDrafter(length=3),
    "suffix": lambda: js.SuffixDrafter(
        3, rollouts=[[0, 1, 2, 3, 4], [4, 4]], siblings=3, max_ngram=4
    ),
    "lookahead": lambda: js.LookaheadDrafter(by_row(3, 1, 2), by_row(3, 2, 1, 3, 3), 2),
    "recycling": lambda: js.RecyclingDrafter(tree=8),
    "medusa": lambda: js.MedusaDrafter(
        fresh(js.MedusaHeads), [(0,), (1,), (0, 0), (0, 1), (1, 0)], by_row(6, 3, 1)
    ),
    "recurrent": lambda: js.RecurrentDrafter(fresh(js.RecurrentHead), paths=3, length=2),
    "eagle3": lambda: js.EagleDrafter(network(js.EagleNetwork, [0, -1]), length=3),
    "mtp_tree": lambda: js.EagleDrafter(network(js.MtpNetwork), length=3, tree=12, paths=3),
    "dspark": lambda: js.BlockDrafter(
        network(js.BlockNetwork, [0, 1], block_size=4, mask_token=0, markov_rank=2)
    ),
}
CHAINS = ["model", "ngram", "suffix", "eagle3", "dspark"]
OTHERS = {"plain": lambda: None, "siblings": lambda: SiblingDrafter(DRAFT.table[0])}

every_drafter = pytest.mark.parametrize("name", DRAFTERS)


@functools.cache
def drafter(name):
    return (DRAFTERS | OTHERS)[name]()
