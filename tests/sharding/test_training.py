"""A drafter learns the same from a batch that is split over a mesh."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxspec as js
from tests.sharding.layouts import AUTO, EXPLICIT
from tests.tables import VOCAB, random_model

pytestmark = pytest.mark.sharding

CONFIG = js.TrainingConfig(steps=3, batch_tokens=32, passage_length=8)
TEXT = np.random.default_rng(0).integers(VOCAB, size=160)
SIZES = {"context_length": 8, "width": 4, "num_layers": 1, "num_heads": 1, "mlp_width": 4}
NETWORK = {"length": 2, "num_layers": 1, "target_layers": [0]}
SHAPES = {
    "eagle": NETWORK,
    "block": NETWORK,
    "medusa": {"num_heads": 2},
    "draft": {"draft": js.TransformerConfig(vocab_size=VOCAB, **SIZES)},
}


def train(kind, layout=None):
    config = replace(CONFIG, batch_tokens=24) if kind == "medusa" else CONFIG  # Four rows.
    options = SHAPES[kind] | {"mesh": layout and layout.mesh}
    return getattr(js, f"train_{kind}")(random_model(0), TEXT, config, **options)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("eagle", AUTO), ("block", EXPLICIT), ("medusa", EXPLICIT), ("draft", AUTO)],
    ids=str,
)
def test_a_split_batch_gives_the_drafter_of_one_device(kind, layout):
    (split, report), (whole, wanted) = train(kind, layout), train(kind)
    assert len(jax.tree.leaves(split)[-1].devices()) == 8
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), split, whole)
    np.testing.assert_allclose(report.divergence, wanted.divergence, rtol=1e-3)
