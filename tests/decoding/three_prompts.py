"""One small job of three prompts, through each way of generating."""

import jax
import numpy as np

import jaxspec as js
from tests.tables import noisy_copy, random_model

KEY = jax.random.key(0)
MODEL = random_model(1, context_length=40)
PROMPTS = [[1, 2, 3], [4], [0, 0, 1, 2, 2]]
DRAFTING = {"drafter": js.ModelDrafter(noisy_copy(MODEL, 0.3), 2), "verifier": "match"}
STOP = js.Stop(words=[[4, 4, 4, 4]])
OPTIONS = {"processors": [js.BadWords([[1, 1]])], "stop": STOP, "logprobs": True, **DRAFTING}


class Letters:
    def decode(self, ids):
        return "".join("abcde"[i] for i in ids)


def generate(key=KEY, prompts=PROMPTS, params=None, max_new_tokens=16, **options):
    out = js.generate(
        key, MODEL, prompts, params, max_new_tokens=max_new_tokens, **OPTIONS | options
    )
    return jax.tree.map(np.asarray, out)


def many(prompts=PROMPTS, params=None, **options):
    options = {"max_new_tokens": 16, "batch_size": 3} | OPTIONS | options
    return js.generate_many(KEY, MODEL, prompts, params, **options)


def stream(**options):
    return js.stream(KEY, MODEL, PROMPTS, **{"max_new_tokens": 16} | OPTIONS | options)


def init(key=KEY, prompts=PROMPTS, params=None, **options):
    options = {"max_new_tokens": 16} | OPTIONS | options
    del options["verifier"]
    return js.init(key, MODEL, prompts, params, **options)


def decode(state, **options):
    options = {"processors": OPTIONS["processors"], "active": [True] * 3} | DRAFTING | options
    return js.decode(state, MODEL, **options)


def row(tree, index):
    def take(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)[index : index + 1]

    return jax.tree.map(take, tree)


def by_index(completions):
    return sorted(completions, key=lambda each: (each.index, each.sample))
