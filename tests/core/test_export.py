"""Functions that take and return the library's types survive `jax.export`'s serialisation."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.jax_utils import export

pytestmark = pytest.mark.quick

LOGITS = np.random.default_rng(0).normal(size=(2, 5)).astype(np.float32)


def lookup(table, tokens):
    return table[tokens % 2]


def reloaded(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize())


def test_a_sampler_runs_after_a_round_trip():
    arguments = jax.random.key(0), LOGITS, js.SamplingParams([0.5, 2.0], top_k=3)
    drawn = reloaded(js.sample, *arguments).call(*arguments)
    assert isinstance(drawn, js.Sample)
    chex.assert_trees_all_equal(drawn, js.sample(*arguments))


def test_a_model_is_known_by_the_name_of_its_function():
    model = js.FunctionModel(lookup, 5, LOGITS, eos=[1, 2])
    run = reloaded(lambda model: model([[1, 0]]), model).call
    np.testing.assert_array_equal(
        run(dataclasses.replace(model, weights=-LOGITS))[0], -LOGITS[::-1]
    )
    with pytest.raises(ValueError, match="must have the same pytree structure"):
        run(dataclasses.replace(model, fn=lambda table, tokens: table[tokens]))


@pytest.mark.parametrize(
    "drafter",
    [
        js.NgramDrafter(),
        js.LookaheadDrafter(2, 2, 2),
        js.RecyclingDrafter([(0,), (1,), (0, 0)]),
        js.ModelDrafter(js.FunctionModel(lookup, 5, LOGITS)),
    ],
    ids=lambda drafter: type(drafter).__name__,
)
def test_states_and_settings_keep_their_structure(drafter):
    model = js.FunctionModel(lookup, 5, LOGITS)
    processors = [js.Penalties(), js.MinLength(1), js.BadWords([[1]]), js.NoRepeatNgram(2)]
    parts = {"drafter": drafter, "processors": [*processors, js.TopPDecay(1), js.LogitBias({1: 2})]}

    def made():
        state = js.init(jax.random.key(0), model, [[1]], max_new_tokens=2, **parts)
        cache = js.KVCache.empty(1, 4, num_layers=2, num_kv_heads=1, head_dim=2, window=[None, 3])
        merged = js.merge_paths(jnp.ones((1, 2, 2), int))
        narrow = js.KVCache.empty(1, 4, num_layers=1, num_kv_heads=1, head_dim=2, int8=True)
        return js.Round(state, merged.tree, None), merged, cache, cache.layer(1), narrow

    shapes = jax.eval_shape(made)
    exported = reloaded(lambda shapes, parts: shapes, shapes, parts)
    assert exported.in_tree == jax.tree.structure(((shapes, parts), {}))
    assert exported.out_tree == jax.tree.structure(shapes)


def test_a_file_can_name_no_class_but_the_librarys():
    with pytest.raises(ValueError, match="must be one of jaxspec's"):
        export._decode({"class": "pathlib:Path", "fields": []})
