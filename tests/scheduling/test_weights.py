"""Weights that are updated in place never run on the cache that the old weights left."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.core.jax_utils.flattened import flattened
from jaxspec.decoding.weights import WeightWatch

KEY, GREEDY, PROMPT = jax.random.key(0), js.SamplingParams(0.0), [1, 2, 3, 4, 5, 6, 7, 1, 2, 3]
OPTIONS = {"max_new_tokens": 4, "logprobs": True}


def new_model():
    config = js.TransformerConfig(
        vocab_size=8, context_length=64, width=8, num_layers=1, num_heads=1, mlp_width=8
    )
    return js.Transformer(config, rngs=nnx.Rngs(0))


def update(model):
    rng = np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        variable[...] += rng.normal(0, 0.3, variable.shape).astype(np.float32)


def assert_drawn_by(model, output, start=0):
    tokens = output.to_lists()[0]
    logprobs = jax.nn.log_softmax(jax.jit(type(model).__call__)(model, np.array([PROMPT + tokens])))
    expected = np.asarray(logprobs)[0, len(PROMPT) - 1 + np.arange(4), tokens]
    np.testing.assert_allclose(output.raw_logprobs[0, start:4], expected[start:], atol=1e-5)


def scheduler(model):
    pool = js.Scheduler(KEY, model, GREEDY, batch_size=1, page_size=4, **OPTIONS)
    pool.add(PROMPT)
    return pool


def test_a_cached_prefix_is_dropped_after_an_update():
    pool = scheduler(model := new_model())
    for _ in range(3):
        assert_drawn_by(model, next(pool).output)
        update(model)
        pool.add(PROMPT)
    assert pool.stats.reused_tokens == 0


def test_a_running_request_is_prefilled_again():
    pool = scheduler(model := new_model())
    assert pool.step() == []
    update(model)
    with pytest.raises(ValueError, match="Make this call before the update"):
        pool.set_model(model, finish_running=True)
    done = next(pool)
    assert_drawn_by(model, done.output, start=1)
    assert (done.versions, pool.version) == ([0, 1, 1, 1], 1)


def test_samples_do_not_share_a_prefill_across_an_update():
    model, options = new_model(), {"num_samples": 3, "batch_size": 1, **OPTIONS}
    done = js.generate_many(KEY, model, [PROMPT], GREEDY, **options)
    next(done)
    update(model)
    for each in done:
        assert_drawn_by(model, each.output)


def test_a_stream_is_prefilled_again():
    chunks = js.stream(KEY, model := new_model(), [PROMPT], GREEDY, **OPTIONS)
    next(chunks)
    update(model)
    assert_drawn_by(model, list(chunks)[-1].output, start=1)


def test_new_arrays_of_the_same_values_count_as_a_change_only_the_first_time():
    variable = nnx.Param(jnp.arange(4, dtype=jnp.bfloat16))
    watch = WeightWatch(flattened([variable, 3, jax.random.key(0)]))
    assert not watch.has_changed()
    changes = []
    for edit in (jnp.copy, jnp.copy, jnp.negative, jnp.copy, jnp.flip):
        variable.set_value(edit(variable[...]))
        changes.append(watch.has_changed())
    assert changes == [True, False, True, False, True]


@pytest.mark.parametrize("make", [np.array, jax.new_ref])
def test_arrays_that_change_without_being_replaced_are_noticed(make):
    weights = make(jnp.ones((2, 3)))
    watch = WeightWatch(flattened([weights]))
    assert not watch.has_changed()
    weights[1, 2] = 1.0000001
    assert [watch.has_changed(), watch.has_changed()] == [True, False]
