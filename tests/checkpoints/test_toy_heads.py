import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.model import causal_inputs
from jaxspec.training.guesses import Text
from jaxspec.training.learner import lesson_for, practise

TEXT = b"    def __init__(self, name):\n        self.name = name\n        return self.name"


@jax.jit
def first_drafts_and_truth(target, medusa, recurrent, tokens):
    hidden = target.forward(*causal_inputs(target, tokens[None])).hidden[0]
    inputs = hidden[:-1], target.embed(tokens[1:])
    states = medusa(*inputs)[:, 0], recurrent(*inputs), hidden[1:]
    return [target.head(state).argmax(axis=-1) for state in states]


def test_the_shipped_heads_fit_the_shipped_target():
    tokens = np.array(list(TEXT), np.int32)
    *drafts, truth = first_drafts_and_truth(js.toy_pair()[0], *js.toy_heads(), tokens)
    for guesses in drafts:
        assert np.mean(np.asarray(guesses) == np.asarray(truth)) > 0.6


@pytest.mark.parametrize("kind", ["eagle", "block"])
def test_the_shipped_drafters_of_format_1_fit_the_shipped_target(kind):
    target, drafter = js.toy_pair()[0], js.toy_drafter(kind)

    @jax.jit
    def agreement(target, drafter, tokens):
        lesson = lesson_for(drafter, target, Text(tokens, tokens >= 0))
        first = practise(np.zeros(2, np.uint32), drafter, target, lesson, lambda guess: guess)[0]
        return (first.logprobs.argmax(-1) == first.wanted.argmax(-1)).mean(where=first.counts)

    assert agreement(target, drafter, np.array([list(TEXT)], np.int32)) > 0.5


def test_there_are_no_other_toy_drafters():
    with pytest.raises(ValueError, match="kind must be 'eagle' or 'block'; got 'medusa'"):
        js.toy_drafter("medusa")


def test_heads_are_not_taken_for_a_model(tmp_path):
    js.save_heads(js.toy_heads()[0], tmp_path)
    with pytest.raises(ValueError, match="holds draft heads, not a model: use load_heads"):
        js.load_model(tmp_path)
