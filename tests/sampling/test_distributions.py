"""Draws follow the oracle's distribution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests import oracle, rows
from tests.stats import assert_distribution, p_value

pytestmark = pytest.mark.optimised

DRAWS = 200_000
ROW = np.float32([0.3, 2.0, -1.0, 1.2, 1.2, -np.inf, 0.0, 1.2, -2.5])


def draw_many(row, params, backend, batch, steps):
    """Tokens `[steps, batch]` from copies of `row`, with one key for every position."""
    return np.asarray(_draw_many(row, params, backend, batch, steps))


@functools.partial(jax.jit, static_argnames=("backend", "batch", "steps"))
def _draw_many(row, params, backend, batch, steps):
    key, logits = jax.random.key(7), jnp.broadcast_to(row, (batch, row.size))

    def step(position):
        return js.sample(key, logits, params, position=position, backend=backend).tokens

    return jax.lax.map(step, jnp.arange(steps))


def test_each_filter_by_both_routes(compiled_backend):
    logits, key = jnp.tile(ROW, (DRAWS, 1)), jax.random.key(0)
    for setting in [(1.0, 0, 1, 0), (0.6, 3, 1, 0), (1.0, 0, 0.7, 0), (2.0, 6, 0.9, 0.45)]:
        params, wanted = js.SamplingParams(*setting), oracle.probs(ROW, *setting)
        assert_distribution(js.sample(key, logits, params, backend=compiled_backend).tokens, wanted)
        masked = js.mask_logits(logits, params, backend=compiled_backend)
        drawn = js.sample(key, masked, params.without_filters(), backend=compiled_backend)
        assert_distribution(drawn.tokens, wanted)


def test_the_test_sees_an_error_of_one_percent():
    tokens = js.sample(jax.random.key(0), jnp.tile(ROW, (DRAWS, 1))).tokens
    assert p_value(tokens, oracle.probs(ROW) + 0.01 * (np.eye(9)[1] - np.eye(9)[3])) < 1e-6


@pytest.mark.parametrize("kind", ["flat", "clustered", "few values"])
def test_rows_of_several_chunks(compiled_backend, kind):
    """Here the kernels' proposals end in every way: accepted, retried, checked and redrawn."""
    row = rows.kinds_of_row(600)[kind].astype(jnp.bfloat16)
    batch, steps = (10_000, 50) if compiled_backend == "pallas" else (4_000, 2)
    for setting in [(1.0, 0, 1, 0), (1.0, 0, 0.8, 0), (1.5, 0, 0.3, 0), (1.2, 0, 0.9, 0.1)]:
        tokens = draw_many(row, js.SamplingParams(*setting), compiled_backend, batch, steps)
        assert_distribution(tokens, oracle.probs(row, *setting))


def test_noise_is_finer_than_bfloat16(compiled_backend):
    row = jnp.zeros(1001, jnp.bfloat16).at[0].set(8)
    tokens = draw_many(row, js.SamplingParams(), compiled_backend, 5_000, 4)
    tail = 1000 / (1000 + np.exp(8))
    assert_distribution((tokens > 0).astype(int), [1 - tail, tail])


def test_one_key_serves_every_position(compiled_backend):
    tokens = draw_many(jnp.zeros(2), js.SamplingParams(), compiled_backend, 1, 10_000)[:, 0]
    assert_distribution((tokens[1:] == tokens[:-1]).astype(int), [0.5, 0.5])


def test_neighbouring_rows_and_positions_are_independent(compiled_backend):
    tokens = draw_many(jnp.zeros(2), js.SamplingParams(), compiled_backend, DRAWS, 2)
    square = tokens.reshape(2, -1, 2).transpose(1, 0, 2).reshape(-1, 4)
    assert_distribution(square @ [8, 4, 2, 1], np.full(16, 1 / 16))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "setting"),
    [("peaked", (1.0, 0, 1, 0)), ("peaked", (1.5, 0, 0.9, 0)), ("flat", (1.0, 5000, 0.95, 0))],
)
def test_the_tail_of_a_full_vocabulary(kind, setting):
    row = rows.kinds_of_row(131_072)[kind].astype(jnp.bfloat16)
    tokens = draw_many(row, js.SamplingParams(*setting), "pallas", 4096, 2500).ravel()
    wanted = oracle.probs(row, *setting)
    assert tokens.size > 10_000_000
    assert_distribution(tokens, wanted)
    # By rank as well, where a small loss shared by many rare tokens adds up.
    octave = np.log2(np.argsort(oracle.ranking(row)) + 1).astype(int)
    assert_distribution(octave[tokens], np.bincount(octave, wanted))
