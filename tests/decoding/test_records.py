"""The alternatives that `top_logprobs` records."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js


def test_alternatives_include_filtered_tokens_but_not_impossible_ones():
    row = jnp.array([0.0, -jnp.inf, 2.0, -200.0])
    model = js.FunctionModel(lambda ids: jnp.broadcast_to(row, (*ids.shape, 4)), vocab_size=4)
    params = js.SamplingParams(top_k=2)
    out = js.generate(jax.random.key(0), model, [[0]], params, max_new_tokens=1, top_logprobs=4)
    raw = np.array([2, 0, -200, -np.inf]) - np.logaddexp(0, 2)
    assert out.top_tokens[0, 0].tolist() == [2, 0, 3, -1]
    np.testing.assert_allclose(out.top_raw_logprobs[0, 0], raw, rtol=1e-5)
    np.testing.assert_allclose(out.top_logprobs[0, 0], [*raw[:2], -np.inf, -np.inf], rtol=1e-5)
