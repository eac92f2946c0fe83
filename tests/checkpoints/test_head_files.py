import json

import jax
import numpy as np
import pytest

import jaxspec as js
from tests.models.tiny import random_heads, tiny_model


def assert_same(loaded, saved, dtype="float32"):
    assert jax.tree.structure(loaded) == jax.tree.structure(saved)
    for found, weight in zip(jax.tree.leaves(loaded), jax.tree.leaves(saved), strict=True):
        np.testing.assert_array_equal(found, weight.astype(dtype).astype("float32"), strict=True)


@pytest.fixture
def folder(tmp_path):
    js.save_heads(random_heads(), tmp_path)
    return tmp_path


@pytest.mark.parametrize("cls", [js.MedusaHeads, js.RecurrentHead])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_new_heads_replace_old_ones(folder, cls, dtype):
    heads = random_heads(cls, seed=1)
    for _ in range(2):
        js.save_heads(heads, folder, dtype=dtype)
        assert_same(js.load_heads(folder, tiny_model()), heads, dtype)
        assert len(list(folder.iterdir())) == 2


def test_heads_load_only_for_their_target_in_any_dtype(folder):
    assert_same(js.load_heads(folder, tiny_model(dtype="bfloat16")), random_heads())
    with pytest.raises(ValueError, match="another model, with the same sizes"):
        js.load_heads(folder, tiny_model(seed=1))
    with pytest.raises(ValueError, match=r"whose hidden_width is 32; got .* with 16"):
        js.load_heads(folder, tiny_model(width=32))


def test_heads_with_no_measured_accuracy_draft_a_chain(folder):
    assert len(js.load_drafter(folder, tiny_model()).tree) == 15
    js.save_heads(jax.tree.map(np.zeros_like, random_heads()), folder)
    assert js.load_drafter(folder, tiny_model()).tree == ((0,), (0, 0), (0, 0, 0))


def test_damaged_weights(folder):
    (path,) = folder.glob("*.safetensors")
    content = path.read_bytes()
    for damaged in (content[:-5], content[:-1] + bytes([content[-1] ^ 1]), b""):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="is damaged or partial"):
            js.load_heads(folder, tiny_model())
    path.unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks {path.name}"):
        js.load_heads(folder, tiny_model())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "reads up to 1; upgrade"),
        ({"model_type": "llama"}, "model_type must be one of .*; got 'llama'"),
        ({"num_heads": 2}, "the sizes in the config"),
        ({"num_heads": 10**6}, "num_heads must be from 1 to 256"),
        ({"mlp_width": 10**12}, "mlp_width must be at most"),
        ({"sha256": "none"}, "sha256 must be 64 hexadecimal digits"),
        ({"target": None}, "it lacks 'target'"),
    ],
)
def test_a_damaged_config(folder, changes, message):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v}))
    with pytest.raises(ValueError, match=message):
        js.load_heads(folder, tiny_model())


def test_an_unknown_key_is_reported(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"scale": 2}))
    with pytest.warns(UserWarning, match="scale = 2"):
        js.load_heads(folder, tiny_model())


def test_a_config_nested_too_deeply(folder):
    (folder / "config.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="nested too deeply"):
        js.load_heads(folder, tiny_model())


def test_heads_and_models_never_overwrite_each_other(folder):
    with pytest.raises(FileExistsError, match="save_model did not write"):
        js.save_model(tiny_model(), folder)
    js.save_model(tiny_model(), folder / "model")
    with pytest.raises(FileExistsError, match="save_heads did not write"):
        js.save_heads(random_heads(), folder / "model")
    with pytest.raises(TypeError, match="heads must be MedusaHeads or a RecurrentHead"):
        js.save_heads(tiny_model(), folder)
