"""What exactness cannot show of an example that 0.1.0 shipped: that its cache is right."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests.releases.eagle_drafter import EagleDrafter, chain, empty_cache
from tests.tables import random_model

pytestmark = pytest.mark.quick


@jax.jit
def guesses_in_one_pass(drafter, target, hidden, tokens):
    cache = empty_cache(1, 0)
    return drafter.run(target, cache, hidden[None], chain(cache, tokens[None]))[0][0]


def test_chunks_and_rounds_give_the_guess_of_one_pass():
    target, prompts = random_model(0), [[1, 2, 3, 4, 0, 1, 1, 2], [3, 4]]
    shapes = jax.eval_shape(EagleDrafter.create, jax.random.key(0), target)
    random = np.random.default_rng(0)
    drafter = jax.device_put(jax.tree.map(lambda leaf: random.normal(0, 0.4, leaf.shape), shapes))
    call = (jax.random.key(0), target, prompts)
    with jax.default_matmul_precision("highest"):
        state = js.init(*call, max_new_tokens=[4, 10], drafter=drafter, prefill_chunk_size=3)
        state = js.decode(state, target, drafter=drafter, verifier="match")
        assert state.output.stats.accepted_by_depth.sum() > 0
        for row, new in enumerate(state.output.to_lists()):
            text = prompts[row] + new
            hidden = jnp.asarray([target.logits_after(text[:end]) for end in range(1, len(text))])
            expected = guesses_in_one_pass(drafter, target, hidden, jnp.asarray(text[1:]))[-1]
            np.testing.assert_allclose(state.drafter_state.guess[row], expected, atol=1e-3)
