"""Functions to export, whose arguments hold every type that `jax.export` may have to name.

`python -m tests.releases.exports` writes their bytes, in a folder named for the installed release.
"""

import gzip
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxspec as js
from jaxspec.core.processor import as_processors

VOCAB = 256
LOGITS = np.sin(np.arange(2 * VOCAB, dtype=np.float32)).reshape(2, VOCAB)


def lookup(table, tokens):
    return jnp.asarray(table)[tokens % 2]


def recur(table, token, state):
    return jnp.asarray(table)[token % 2], state


def at_cursor(table, tokens, cache, cursor):
    return jnp.asarray(table)[tokens % 2], cache


def make_cache(capacity):
    return jnp.zeros((1, capacity))


def step_arguments():
    model, drafter = js.FunctionModel(lookup, VOCAB, LOGITS), js.NgramDrafter()
    options = {"max_new_tokens": 8, "drafter": drafter, "logprobs": True}
    state = js.init(jax.random.key(0), model, [[1, 2, 1]], js.SamplingParams(0.0), **options)
    return state, model, drafter


def step(state, model, drafter):
    return js.step(state, model, drafter=drafter)


def constrain(constraint):
    sequences = js.Sequences.start([[1]], 1)
    return js.process_logits([constraint], sequences, LOGITS[:1], stop=js.Stop(0))[0]


def types_of_0_2_0():
    """The library's types and their states. Networks are left out, as Flax's do not serialise."""
    key, model = jax.random.key(0), js.FunctionModel(lookup, VOCAB, LOGITS, eos=1)
    sizes = {"context_length": 16, "num_heads": 1, "head_dim": 2, "mlp_width": 2, "width": 2}
    delta = js.DeltaNetConfig(num_key_heads=1, num_value_heads=1, key_dim=2, value_dim=2)
    mixers = [delta, js.AttentionConfig(num_kv_heads=1, head_dim=2)]
    config = js.TransformerConfig(vocab_size=VOCAB, num_layers=1, **sizes)
    hybrid = js.TransformerConfig(vocab_size=VOCAB, num_layers=2, mixers=mixers, **sizes)
    processors = [
        js.Penalties(),
        js.MinLength(1),
        js.BadWords([[2]]),
        js.NoRepeatNgram(2),
        js.TopPDecay(1),
        js.LogitBias({1: 2}),
        js.Constraint.choice(["a"], js.ByteTokenizer()),
    ]
    drafters = [
        js.Adaptive(js.ModelDrafter(model), costs=[1, 2], lengths=[0, 2]),
        js.LookaheadDrafter(2, 2, 2),
        js.NgramDrafter(),
        js.RecyclingDrafter([(0,), (1,), (0, 0)]),
        js.SuffixDrafter(2),
    ]
    adapters = [
        model,
        js.RecurrentModel(recur, VOCAB, LOGITS, initial_state=jnp.zeros(1)),
        js.CursorModel(at_cursor, VOCAB, LOGITS, make_cache=make_cache),
    ]
    target = js.Transformer(config, rngs=nnx.Rngs(0))
    profile, rngs = js.TargetProfile.of(target), nnx.Rngs(0)
    with_networks = [
        js.MedusaDrafter(js.MedusaHeads(target, rngs=rngs), [(0,), (1,)]),
        js.RecurrentDrafter(js.RecurrentHead(target, rngs=rngs)),
        js.EagleDrafter(js.EagleNetwork(profile, config, [0], rngs=rngs)),
        js.BlockDrafter(
            js.BlockNetwork(profile, config, [0], block_size=2, mask_token=0, rngs=rngs)
        ),
    ]

    def init(model, **options):
        return js.init(key, model, [[1]], max_new_tokens=2, **options)

    def forward(model):
        block = js.Block(jnp.ones((1, 1), int), jnp.zeros((1, 1), int), jnp.ones((1, 1, 1), bool))
        cache = model.init_cache(1, 4)
        return block, cache, model.forward(cache, block)

    def results():
        cache = js.KVCache.empty(1, 4, num_layers=2, num_kv_heads=1, head_dim=2, window=[None, 3])
        out = js.generate(key, model, [[1]], max_new_tokens=2, logprobs=True)
        return [
            js.step(init(model, drafter=drafters[2]), model, drafter=drafters[2]),
            init(model, processors=processors),
            [init(model, drafter=drafter).drafter_state for drafter in drafters],
            [init(target, drafter=drafter).drafter_state for drafter in with_networks],
            [forward(each) for each in (*adapters, js.Transformer(hybrid, rngs=nnx.Rngs(0)))],
            (cache, cache.layer(1), js.merge_paths(jnp.ones((1, 2, 2), int))),
            (js.sample(key, LOGITS), js.token_logprobs(LOGITS, jnp.zeros(2, int))),
            (js.score(model, out), js.beam_search(model, [[1]], max_new_tokens=2, num_beams=2)),
        ]

    return jax.eval_shape(results), adapters, drafters, js.ProcessorChain(processors)


def unchanged(logits, history):
    return logits


def types_of_0_3_0():
    key, model = jax.random.key(0), js.FunctionModel(lookup, VOCAB, LOGITS)
    processors = [js.ThinkingBudget(1, "</think>", js.ByteTokenizer()), unchanged]

    def results():
        state = js.init(key, model, [[1]], max_new_tokens=2, processors=processors)
        cache = js.KVCache.empty(1, 4, num_layers=1, num_kv_heads=1, head_dim=2, int8=True)
        return state, state.output.grouped(1), cache

    return jax.eval_shape(results), as_processors(processors, VOCAB)


ADDED_TYPES = {"0.2.0": types_of_0_2_0, "0.3.0": types_of_0_3_0}
"""For each release, the types that it added."""


def folder_of(release):
    return Path(__file__).with_name(release)


def write(release):
    (folder := folder_of(release)).mkdir()
    functions = {"step": (step, step_arguments()), "types": (lambda *_: (), ADDED_TYPES[release]())}
    constraint = js.Constraint.json({"type": "boolean"}, js.ByteTokenizer())
    functions["constrain"] = (constrain, [constraint])
    np.savez_compressed(folder / "constraint.npz", *jax.tree.leaves(constraint))
    for name, (function, arguments) in functions.items():
        data = jax.export.export(jax.jit(function))(*arguments).serialize()
        (folder / f"{name}.exported.gz").write_bytes(gzip.compress(data, mtime=0))


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # Tracebacks hold paths.
    write(js.__version__)
