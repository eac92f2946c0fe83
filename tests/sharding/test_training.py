"""A drafter or a policy learns the same from a batch that is split over a mesh."""

import functools
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

import jaxspec as js
from tests.models.tiny import tiny_model
from tests.sharding.layouts import AUTO, EXPLICIT, Layout, split, traffic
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
    (parted, report), (whole, wanted) = train(kind, layout), train(kind)
    assert len(jax.tree.leaves(parted)[-1].devices()) == 8
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), parted, whole)
    np.testing.assert_allclose(report.divergence, wanted.divergence, rtol=1e-3)


POLICY = tiny_model(context_length=128, num_layers=1)
ROWS = np.random.default_rng(0).integers(16, size=(8, 100)), np.arange(8) * 11 + 9


def total_logprob(model, tokens, lengths):
    return js.score(model, tokens[:, :4], (tokens[:, 4:], lengths)).logprobs.sum()


@functools.cache
def gradient_on_one_device():
    return jax.jit(jax.grad(total_logprob))(POLICY, *ROWS)


@pytest.mark.parametrize("kind", ["auto", "explicit", "manual"])
def test_a_split_batch_gives_one_devices_policy_gradient_and_moves_no_states(kind, monkeypatch):
    monkeypatch.setattr("jaxspec.models.whole_pass._FEW_PRODUCTS", 0)  # Pack this tiny model too.
    layout, gradient = Layout(kind, 4, 1), jax.grad(total_logprob)
    if kind == "manual":
        specs = {"in_specs": (jax.P(), jax.P("data"), jax.P("data")), "out_specs": jax.P()}
        gradient = jax.shard_map(gradient, mesh=layout.mesh, **specs)
    arguments = jax.device_put(POLICY, jax.NamedSharding(layout.mesh, jax.P())), *layout.place(ROWS)
    with jax.set_mesh(layout.mesh):
        compiled = jax.jit(gradient).lower(*arguments).compile()
    got, wanted = jax.device_get((compiled(*arguments), gradient_on_one_device()))
    chex.assert_trees_all_close(got, wanted, atol=1e-2, rtol=1e-4)
    assert max(traffic(compiled)) < 100 * POLICY.config.width  # The hidden states of one row.


def test_weights_that_are_cut_along_both_axes_give_one_devices_gradient(monkeypatch):
    monkeypatch.setattr("jaxspec.models.whole_pass._FEW_PRODUCTS", 0)
    layout = Layout("explicit", 2, 2)
    with jax.set_mesh(layout.mesh):
        got = jax.jit(jax.grad(total_logprob))(split(POLICY, layout, "data"), *layout.place(ROWS))
    chex.assert_trees_all_close(jax.device_get(got), gradient_on_one_device(), atol=1e-2, rtol=1e-4)
    assert got.layers[0].mlp.down.weight[...].addressable_data(0).shape == (8, 12)


def test_load_model_cuts_inputs_along_a_data_axis(tmp_path):
    js.save_model(js.quantize(POLICY), tmp_path)
    weight = js.load_model(tmp_path, mesh=AUTO.mesh, data_axis="data").layers[0].mlp.down.weight
    parts = [part.addressable_data(0).shape for part in jax.tree.leaves(weight)]
    assert sorted(parts) == [(4, 1), (4, 12)]
    with pytest.raises(ValueError, match=r"data_axis must be None or one of \('data',\)"):
        js.load_model(tmp_path, mesh=AUTO.mesh, data_axis="model")
    with pytest.raises(ValueError, match="data_axis needs a mesh"):
        js.load_model(tmp_path, data_axis="data")
