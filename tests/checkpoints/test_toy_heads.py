import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.model import causal_inputs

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


def test_there_is_a_toy_drafter_of_each_kind():
    kinds = {"draft": js.ModelDrafter, "medusa": js.MedusaDrafter, "recurrent": js.RecurrentDrafter}
    kinds |= {"eagle": js.EagleDrafter, "block": js.BlockDrafter}
    assert {kind: type(js.toy_drafter(kind)) for kind in kinds} == kinds
    with pytest.raises(ValueError, match=r"kind must be one of 'draft', .*; got 'ngram'"):
        js.toy_drafter("ngram")


def test_heads_are_not_taken_for_a_model(tmp_path):
    js.save_heads(js.toy_heads()[0], tmp_path)
    with pytest.raises(ValueError, match="holds draft heads, not a model: use load_heads"):
        js.load_model(tmp_path)
