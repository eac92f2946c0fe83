"""Writing a model in the library's own format, and reading it back."""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxspec as js
from tests.models.random_weights import random_lora
from tests.models.tiny import full_pass, tiny_model

pytestmark = pytest.mark.quick

VERSION_1 = Path(__file__).parent / "version_1"
VERSION_2 = Path(__file__).parent / "version_2"
VERSION_3 = Path(__file__).parent / "version_3"
VERSION_4 = Path(__file__).parent / "version_4"


def test_a_saved_model_comes_back_the_same(tmp_path):
    js.save_model(tiny_model(), tmp_path / "new", dtype="float16")
    assert load_file(tmp_path / "new/model.safetensors")["embedding"].dtype == np.float16
    model = tiny_model(
        window=(4, None), sinks=1, eos=(3, 4), rope_scaling=(1, 0.5), tied_head=False
    )
    js.save_model(model, tmp_path / "new")
    loaded = js.load_model(tmp_path / "new")
    assert loaded.config == model.config
    chex.assert_trees_all_equal(loaded, model)


def test_adapters_are_saved_unmerged_and_in_float32(tmp_path):
    policy = random_lora(
        tiny_model(dtype="bfloat16"), rank=3, alpha=5, targets=["v_proj", "o_proj"]
    )
    js.save_model(policy, tmp_path)
    loaded = js.load_model(tmp_path, "bfloat16")
    assert jax.tree.structure(loaded) == jax.tree.structure(policy)
    chex.assert_trees_all_equal(loaded, policy, strict=True)

    config = json.loads((tmp_path / "config.json").read_text())
    config["adapters"]["layers.0.attention.qkv"]["layout"].pop(1)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="layout must be runs of rows whose sum divides 32"):
        js.load_model(tmp_path)


@pytest.mark.parametrize("trainable", [False, True])
def test_a_quantised_model_comes_back_the_same(tmp_path, monkeypatch, trainable):
    policy = random_lora(tiny_model(dtype="bfloat16", num_layers=1), rank=3)
    small = js.quantize(policy, cache=True, trainable=trainable)
    js.save_model(small, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 4
    monkeypatch.setattr("jaxspec.checkpoints.loading.on_cpu", lambda: False)  # The stored dtype.
    loaded = js.load_model(tmp_path)
    assert jax.tree.structure(loaded) == jax.tree.structure(small)
    chex.assert_trees_all_equal(loaded, small, strict=True)

    wide = js.load_model(tmp_path, widen=True).embedding[...]
    wanted = policy.embedding[...] if trainable else small.embedding[...].widen()
    chex.assert_trees_all_equal(wide, wanted, strict=True)


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    js.save_model(tiny_model(), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 5, "new": 1}))
    with pytest.raises(ValueError, match=r"format_version is 5.*upgrade"):
        js.load_model(tmp_path)


def test_numpy_sizes_are_saved(tmp_path):
    model = tiny_model().with_window([np.int64(4), None], sinks=np.int32(1))
    js.save_model(model, tmp_path)
    assert js.load_model(tmp_path).config == model.config


@pytest.mark.parametrize("changes", [{"num_layers": 10**6}, {"context_length": 10**12}])
def test_absurd_sizes_are_refused(tmp_path, changes):
    config = json.loads((VERSION_1 / "model/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ValueError, match=f"{next(iter(changes))} must be at most"):
        js.load_model(tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_files_of_the_first_release_give_what_they_gave_there(tmp_path):
    wanted = json.loads((VERSION_1 / "outputs.json").read_text())
    model = js.load_model(VERSION_1 / "model")
    logits = full_pass(model, np.array([[1, 2, 3, 4, 5, 6]]))[0, -1]
    np.testing.assert_allclose(logits, wanted["model"], atol=1e-4)
    for kind in ("medusa", "recurrent"):
        heads = js.load_heads(VERSION_1 / kind, model)
        np.testing.assert_allclose(heads(logits, -logits).ravel(), wanted[kind], atol=1e-3)
    # Their accuracy is noise, as if an optimizer had updated it.
    assert js.load_drafter(VERSION_1 / "medusa", model).tree == ((0,), (0, 0))
    assert isinstance(js.load_drafter(VERSION_1 / "recurrent", model), js.RecurrentDrafter)

    js.save_model(model, tmp_path, dtype="float16")
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 2
    chex.assert_trees_all_equal(js.load_model(tmp_path), model)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["eagle", "block"])
def test_a_drafter_of_version_1_drafts_what_it_drafted(kind):
    model = js.load_model(VERSION_1 / "model")
    drafter, greedy = js.load_drafter(VERSION_1 / kind, model), js.SamplingParams(0)
    state = js.init(
        jax.random.key(0), model, [[1, 2, 3]], greedy, max_new_tokens=4, drafter=drafter
    )
    logits = js.step(state, model, drafter=drafter).tree.logits[0, :2]
    wanted = json.loads((VERSION_1 / "drafts.json").read_text())[kind]
    np.testing.assert_allclose(logits, wanted, atol=1e-4)


def test_a_file_of_version_2_gives_what_it_gave(tmp_path):
    model = js.load_model(VERSION_2 / "model")
    wanted = json.loads((VERSION_2 / "outputs.json").read_text())["model"]
    logits = full_pass(model, np.array([[1, 2, 3, 4, 5, 6]]))[0, -1]
    np.testing.assert_allclose(logits, wanted, atol=1e-4)
    js.save_model(model, tmp_path, dtype="float16")
    old, new = (
        json.loads((x / "config.json").read_text()) for x in (VERSION_2 / "model", tmp_path)
    )
    assert old.items() <= new.items()


@pytest.mark.parametrize("folder", [VERSION_3, VERSION_4], ids=["adapters", "quantised"])
def test_files_of_versions_3_and_4_give_what_they_gave(folder):
    logits = full_pass(js.load_model(folder / "model"), np.array([[1, 2, 3, 4, 5, 6]]))[0, -1]
    wanted = json.loads((folder / "outputs.json").read_text())["model"]
    np.testing.assert_allclose(logits, wanted, atol=1e-4)
