"""How hypotheses and searches end. All searches share one set of shapes."""

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec import FinishReason
from tests.tables import table_model

pytestmark = pytest.mark.quick

V = 8
# A lower id is always likelier. The last column is padding.
MODEL = table_model([*-0.1 * np.arange(V), 9], vocab_size=V, eos=(0,))


@jax.jit
def _search(limit, stop, bias, diversity):
    settings = {"stop": stop, "processors": [js.LogitBias(bias)], "diversity": diversity}
    settings |= {"num_beams": 2, "capacity": 2, "length_penalty": 2, "early_stopping": "never"}
    return js.beam_search(MODEL, np.ones((1, 1), np.int32), max_new_tokens=limit, **settings)


def search(words, limit=1, bias=0.0, diversity=0.0):
    """With the model's own EOS, and stop words of one token."""
    stop = js.Stop(words=np.resize(words, (V, 1)))
    return _search(limit, stop, np.full(V, bias, np.float32), diversity)


@pytest.mark.parametrize(
    ("words", "reasons", "lengths"),
    [
        ([7], [FinishReason.EOS, FinishReason.LENGTH], [0, 1]),
        ([0, 1], [FinishReason.EOS, FinishReason.STOP_WORD], [0, 1]),
    ],
)
def test_an_eos_comes_before_a_stop_word_and_both_before_the_limit(words, reasons, lengths):
    beams = search(words)
    assert beams.to_lists(include_eos=True) == [[[0], [1]]]
    assert (beams.finish_reason[0].tolist(), beams.lengths[0].tolist()) == (reasons, lengths)


def test_padding_takes_no_mass():
    wanted = jax.nn.log_softmax(-0.1 * np.arange(V))[:2]
    np.testing.assert_allclose(search([7]).cumulative_logprobs[0], wanted, rtol=1e-5)


def test_a_beam_goes_on_when_all_likelier_tokens_are_stop_words():
    beams = search(range(7), limit=2)
    assert beams.to_lists(include_eos=True) == [[[7, 0], [7, 1]]]


@pytest.mark.parametrize("settings", [{"bias": -np.inf}, {"diversity": -1.0}])
def test_banning_every_token_or_a_traced_negative_diversity_flags_the_row(settings):
    beams = search([7], **settings)
    assert (beams.ok.tolist(), beams.to_lists()) == ([False], [[]])
