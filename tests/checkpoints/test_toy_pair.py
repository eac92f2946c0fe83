"""The weights that ship with the package."""

from pathlib import Path

import chex
import jax
import numpy as np
from scipy.special import softmax

import jaxspec as js
from tests.models.tiny import full_pass

TEXT = b'def first(items):\n    """Return the first of the items, or None if there are none."""\n'


def test_the_pair_is_small_and_the_draft_is_accepted_more_often_than_not():
    folder = Path(js.__file__).parent / "checkpoints/toy_weights"
    assert 0 < sum(path.stat().st_size for path in folder.glob("*/*")) <= 5_000_000
    pair = js.toy_pair()
    chex.assert_type(jax.tree.leaves(pair), np.float32)
    assert [(model.vocab_size, model.context_length) for model in pair] == [(256, 512)] * 2
    target, draft = (softmax(full_pass(model, np.array([list(TEXT)])), axis=-1) for model in pair)
    assert np.minimum(target, draft).sum(axis=-1).mean() > 0.5
    # An untrained pair can agree too, so the target must also predict the text.
    assert -np.log(target[0, np.arange(len(TEXT) - 1), list(TEXT[1:])]).mean() < 1.3
