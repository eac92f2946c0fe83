"""What is recorded beside each token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr

import jaxspec as js
from pallas_kernels.support import interpreting
from tests import oracle, rows


def test_alternatives_include_filtered_tokens_but_not_impossible_ones():
    row = jnp.array([0.0, -jnp.inf, 2.0, -200.0])
    model = js.FunctionModel(lambda ids: jnp.broadcast_to(row, (*ids.shape, 4)), vocab_size=4)
    params = js.SamplingParams(top_k=2)
    out = js.generate(jax.random.key(0), model, [[0]], params, max_new_tokens=1, top_logprobs=4)
    raw = np.array([2, 0, -200, -np.inf]) - np.logaddexp(0, 2)
    assert out.top_tokens[0, 0].tolist() == [2, 0, 3, -1]
    np.testing.assert_allclose(out.top_raw_logprobs[0, 0], raw, rtol=1e-5)
    np.testing.assert_allclose(out.top_logprobs[0, 0], [*raw[:2], -np.inf, -np.inf], rtol=1e-5)


@pytest.mark.parametrize("way", ["plain", "match", "rejection"])
def test_records_of_long_rows(backend, way):
    """The model's row is the same at every position, so each record is the oracle's for it."""
    size = 300 if interpreting.value else 4501
    logits, params, settings = rows.cases(size, jnp.float32, stride=67 if interpreting.value else 4)
    model = js.FunctionModel(
        lambda rows, ids: rows[:, None] + 0 * ids[..., None], size, jnp.asarray(logits)
    )
    drafter = None if way == "plain" else js.ModelDrafter(model, 1)
    out = js.generate(
        *(jax.random.key(0), model, [[0]] * len(logits), params),
        max_new_tokens=2,
        drafter=drafter,
        verifier="match" if way == "plain" else way,
        backend=backend,
        top_logprobs=3,
        entropy=True,
        kept_tokens=5,
    )
    out = jax.tree.map(np.asarray, out)
    for (index, position), token in np.ndenumerate(out.tokens[:, :2]):
        at, row, setting = (index, position), logits[index], settings[index]
        kinds = rows.expected_probs(row, setting, out.kept[at]), oracle.probs(row, setting[0])
        got = out.logprobs[at], out.tempered_logprobs[at], out.raw_logprobs[at]
        wanted = np.log([p[token] for p in (*kinds, oracle.probs(row))])
        np.testing.assert_allclose(got, wanted, 2e-6, 1e-5, err_msg=str(setting))
        got = out.entropy[at], out.tempered_entropy[at]
        np.testing.assert_allclose(got, [entr(p).sum() for p in kinds], 1e-5, 1e-5)
        best = oracle.ranking(row)[:5]
        assert out.top_tokens[at].tolist() == best[:3].tolist()
        np.testing.assert_allclose(np.exp(out.top_logprobs[at]), kinds[0][best[:3]], 1e-4, 1e-30)
        assert out.kept_tokens[at].tolist() == np.where(range(5) < out.kept[at], best, -1).tolist()
