"""`save_drafter` writes whatever `load_drafter` gives, and it comes back the same."""

import json
from dataclasses import replace
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jaxspec as js
from jaxspec.models.drafting.draft_network import DraftVocabulary
from tests.checkpoints.published_drafters import write_dflash, write_eagle
from tests.models.tiny import EXPERTS, random_heads, random_like, tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

VERSION_1, VERSION_2 = (Path(__file__).parent / f"version_{number}" for number in (1, 2))


def network(cls, *features, options=(), **changes):
    config = replace(tiny_model().config, tied_head=False, **changes)
    profile = js.TargetProfile.of(tiny_model())
    return random_like(lambda: cls(profile, config, *features, **dict(options), rngs=nnx.Rngs(0)))


def eagle(**changes):
    return js.EagleDrafter(network(js.EagleNetwork, [0, 1], **changes), 3, tree=6, paths=2)


def block(**changes):
    options = {"block_size": 4, "mask_token": 1, "markov_rank": 2, "confidence_inputs": 18}
    made = network(js.BlockNetwork, [-1, 1], options=options, **{"qk_norm": True} | changes)
    made.copy_context()
    return js.BlockDrafter(made, 2)


def with_small_head(drafter):
    drafter.network.vocabulary = DraftVocabulary.of(np.array([2, 3, 9]), 16, None, jnp.eye(3, 16))
    return drafter


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same(loaded, saved):
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    chex.assert_trees_all_equal(loaded, saved)


# Each drafter, and the `speculators_model_type` or `model_type` that it is saved under.
DRAFTERS = {
    "eagle": (eagle, "eagle3"),
    "small head": (lambda: with_small_head(eagle(qk_norm=True)), "eagle3"),
    "more query heads": (
        lambda: eagle(num_heads=6, qkv_bias=True, attention_output_bias=True),
        "eagle3",
    ),
    "more key heads": (lambda: eagle(num_heads=3, num_kv_heads=3), "eagle3"),
    "too many heads": (lambda: eagle(num_heads=18), "jaxspec-eagle"),
    "scaled rope": (lambda: with_small_head(eagle(rope_scaling=(1, 0.5))), "jaxspec-eagle"),
    "no last norm": (lambda: eagle(options={"norm_before_head": False}), "jaxspec-eagle"),
    "layers out of order": (
        lambda: js.EagleDrafter(network(js.EagleNetwork, [1, 0]), 3),
        "jaxspec-eagle",
    ),
    "block": (block, "dspark"),
    "some windows": (lambda: block(window=(5, None)), "dspark"),
    "block for Gemma": (lambda: block(embedding_scale=4.0, logit_cap=3.0), "jaxspec-block"),
    "mtp": (
        lambda: js.EagleDrafter(network(js.MtpNetwork, num_layers=1, mlps=(EXPERTS,)), 2),
        "jaxspec-mtp",
    ),
    "medusa": (lambda: js.MedusaDrafter(random_heads(), [[0], [1], [0, 0]]), "jaxspec-medusa"),
    "recurrent": (
        lambda: js.RecurrentDrafter(random_heads(js.RecurrentHead), 2, 3),
        "jaxspec-recurrent",
    ),
    "draft": (lambda: js.ModelDrafter(tiny_model(1), 6), "jaxspec"),
}


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_saved_drafter_loads_as_it_was(name, tmp_path):
    make, kind = DRAFTERS[name]
    drafter = make()
    js.save_drafter(drafter, tmp_path, dtype="float16")
    js.save_drafter(drafter, tmp_path)
    stated = config_of(tmp_path)
    assert stated.get("speculators_model_type", stated.get("model_type")) == kind
    assert len(list(tmp_path.iterdir())) == 2
    assert_same(js.load_drafter(tmp_path, tiny_model()), drafter)
    if name != "draft":
        with pytest.raises(ValueError, match="a different embedding"):
            js.load_drafter(tmp_path, tiny_model(seed=1))
        with pytest.raises(ValueError, match="not a model"):
            js.load_model(tmp_path)
    if kind.startswith("jaxspec"):
        with pytest.raises(ValueError, match="target_name must be None, as speculators' layout"):
            js.save_drafter(drafter, tmp_path, target_name="owner/model")


@pytest.mark.parametrize("write", [write_eagle, write_dflash])
def test_a_published_drafter_for_a_target_with_a_scale_and_a_cap(write, tmp_path):
    target = tiny_model(embedding_scale=4.0, logit_cap=0.5)
    drafter = js.load_drafter(write(tmp_path), target)
    js.save_drafter(drafter, tmp_path / "saved")
    assert_same(js.load_drafter(tmp_path / "saved", target), drafter)


@pytest.mark.parametrize(
    ("window", "non_causal"), [(None, True), ((None, None), True), (5, False), ((5, None), False)]
)
def test_vllm_is_told_that_a_block_without_windows_is_not_causal(tmp_path, window, non_causal):
    js.save_drafter(block(window=window), tmp_path)
    assert config_of(tmp_path)["sliding_window_non_causal"] is non_causal


def test_vllm_is_told_what_it_has_no_right_default_for(tmp_path):
    js.save_drafter(eagle(), tmp_path)
    layers = config_of(tmp_path)["transformer_layer_config"]
    assert (layers["hidden_act"], layers["num_aux_hidden_states"]) == ("silu", 2)


def test_padded_heads_are_kept_once_they_have_been_trained(tmp_path):
    js.save_drafter(eagle(num_heads=6), tmp_path)
    assert config_of(tmp_path)["transformer_layer_config"]["num_attention_heads"] == 8
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["layers.1.self_attn.o_proj.weight"] += 0.1
    save_file(tensors, tmp_path / "model.safetensors")
    assert js.load_drafter(tmp_path, tiny_model()).network.config.num_heads == 8


def test_heads_and_drafts_also_open_as_what_they_hold(tmp_path):
    js.save_drafter(js.MedusaDrafter(random_heads(), 4), tmp_path / "heads")
    js.save_drafter(js.ModelDrafter(tiny_model()), tmp_path / "model")
    assert_same(js.load_heads(tmp_path / "heads", tiny_model()), random_heads())
    assert_same(js.load_model(tmp_path / "model"), tiny_model())


def test_what_is_refused(tmp_path):
    with pytest.raises(TypeError, match="or a ModelDrafter; got NgramDrafter"):
        js.save_drafter(js.NgramDrafter(), tmp_path)
    with pytest.raises(TypeError, match="model must be a Transformer; got FunctionModel"):
        js.save_drafter(
            js.ModelDrafter(js.FunctionModel(lambda x: jax.nn.one_hot(x, 16), 16)), tmp_path
        )
    with pytest.raises(ValueError, match="no place for its activation, 'relu'"):
        js.save_drafter(eagle(activation="relu"), tmp_path, target_name="owner/model")
    assert not list(tmp_path.iterdir())
    js.save_model(tiny_model(), tmp_path / "model")
    with pytest.raises(FileExistsError, match="save_drafter did not write"):
        js.save_drafter(eagle(), tmp_path / "model")
    js.save_drafter(eagle(), tmp_path)
    stated = config_of(tmp_path)
    stated["jaxspec"]["format_version"] = 3
    (tmp_path / "config.json").write_text(json.dumps(stated))
    with pytest.raises(ValueError, match="format_version is 3"):
        js.load_drafter(tmp_path, tiny_model())


@pytest.mark.parametrize("kind", ["padded", "mtp"])
def test_a_drafter_of_version_2_drafts_what_it_drafted(kind):
    model = js.load_model(VERSION_1 / "model")
    drafter, greedy = js.load_drafter(VERSION_2 / kind, model), js.SamplingParams(0)
    state = js.init(
        jax.random.key(0), model, [[1, 2, 3]], greedy, max_new_tokens=4, drafter=drafter
    )
    logits = js.step(state, model, drafter=drafter).tree.logits[0]
    wanted = json.loads((VERSION_2 / "drafts.json").read_text())[kind]
    np.testing.assert_allclose(logits, wanted, atol=1e-4)
