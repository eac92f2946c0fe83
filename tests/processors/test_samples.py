"""With several samples of a prompt, `init` sees the rows and keys that a replay shows it."""

from dataclasses import dataclass, field
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.processor import init_samples
from tests.tables import random_model

VOCAB, PROMPTS = 5, [[1, 2], [3]]
SAMPLES = [prompt for prompt in PROMPTS for _ in range(3)]
KEYS = js.request_keys(jax.random.key(0), len(SAMPLES))
MODEL = random_model(3)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Noise:
    key: Any
    scale: Any = 1.0

    def init(self, sequences, stop, vocab_size):
        shape = len(sequences.tokens), vocab_size
        return jax.random.normal(self.key, shape) * jnp.reshape(self.scale, (-1, 1))

    def advance(self, state, token):
        return state

    def apply(self, state, logits, params):
        return logits + state, params


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KeyedNoise:
    scales: tuple[float, ...] = field(default=(1.0,), metadata={"static": True})

    def init(self, sequences, stop, vocab_size, keys):
        noise = jax.vmap(lambda key: jax.random.normal(key, (vocab_size,)))(keys)
        return noise * jnp.array(self.scales)[:, None]

    advance, apply = Noise.advance, Noise.apply


@jax.jit
def when_drawn(processor):
    sequences, stop = js.Sequences.start(PROMPTS, 4), js.Stop(0).broadcast(2)
    return init_samples(js.ProcessorChain((processor,)), sequences, stop, VOCAB, KEYS)


@jax.jit
def when_replayed(processor, keys=KEYS):
    sequences, stop = js.Sequences.start(SAMPLES, 4), js.Stop(0).broadcast(6)
    return js.ProcessorChain((processor,)).init(sequences, stop, VOCAB, keys)


CASES = {
    "shared": lambda by_row: Noise(KEYS[0]),
    "a raw key as long as the batch": lambda by_row: Noise(jax.random.PRNGKey(0)),
    "by prompt": lambda by_row: Noise(KEYS[0], jnp.array(by_row(1.0, 2.0))),
    "keyed": lambda by_row: KeyedNoise(),
    "static by prompt": lambda by_row: KeyedNoise(by_row(1.0, 2.0)),
    "nested": lambda by_row: js.ProcessorChain((js.MinLength(by_row(1, 2)), KeyedNoise())),
    "tables by prompt": lambda by_row: js.LogitBias(by_row({1: 2.0}, {})),
}


@pytest.mark.parametrize("case", CASES)
def test_each_sample_starts_as_its_replay_does(case):
    drawn = when_drawn(CASES[case](lambda first, second: (first, second)))
    replayed = when_replayed(CASES[case](lambda first, second: (first,) * 3 + (second,) * 3))
    chex.assert_trees_all_close(drawn, replayed, rtol=1e-6)


def test_a_wrong_number_of_settings_is_counted_against_the_prompts():
    with pytest.raises(ValueError, match=r"shape \(2,\); got shape \(3,\)"):
        when_drawn(js.Penalties([1.0, 1.1, 1.2]))


def test_a_processor_that_takes_keys_is_refused_without_them():
    assert js.ProcessorChain((js.ProcessorChain((KeyedNoise(),)),)).takes_keys
    assert not js.ProcessorChain((js.ProcessorChain((Noise(KEYS[0]),)),)).takes_keys
    with pytest.raises(ValueError, match="init takes keys, but these rows have none"):
        when_replayed(KeyedNoise(), None)


def test_score_replays_the_noise_of_samples_in_any_order_and_of_later_turns():
    def error(output, processors):
        return abs(js.score(MODEL, output, processors=processors).logprobs - output.logprobs).max()

    def rollouts(*processors):
        options = {"max_new_tokens": 3, "processors": processors}
        state = js.init(KEYS[0], MODEL, PROMPTS, num_samples=4, logprobs=True, **options)
        state = js.extend(
            js.decode(state, MODEL, processors=processors), MODEL, [[1]] * 8, **options
        )
        return js.decode(state, MODEL, processors=processors).output

    unkeyed = Noise(KEYS[1])
    output = rollouts(unkeyed)
    assert type(output) is js.Generation
    assert error(output, [unkeyed]) < 1e-5 < error(output, [Noise(KEYS[2])])
    reversed_rows = jax.tree.map(lambda leaf: np.asarray(leaf)[::-1], rollouts(KeyedNoise()))
    assert error(reversed_rows, [KeyedNoise()]) < 1e-5


def test_a_schedulers_samples_have_the_keys_that_generate_gives_them():
    call = KEYS[0], MODEL, PROMPTS
    options = {"max_new_tokens": 3, "num_samples": 4, "processors": [KeyedNoise()]}
    completions = sorted(js.generate_many(*call, **options), key=lambda c: (c.index, c.sample))
    stacked = jax.tree.map(lambda *rows: np.concatenate(rows), *(c.output for c in completions))
    wanted = js.generate(*call, **options)
    assert stacked.to_lists() == wanted.to_lists()
    assert np.all(stacked.request_keys == wanted.request_keys)
