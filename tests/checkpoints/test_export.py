"""Exports that need no transformers to check: tensors, files, dtypes and refusals."""

import errno
import json
import os

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxspec as js
from jaxspec.checkpoints.export import folder as export_folder
from tests.checkpoints.files import EMBEDDING, llama_tensors, stored_tensors, write_llama
from tests.models.random_weights import random_lora
from tests.models.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEAD, DOWN = "lm_head.weight", "model.layers.0.mlp.down_proj.weight"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def in_bfloat16(tensors):
    return {name: tensor.astype(jnp.bfloat16) for name, tensor in tensors.items()}


def assert_same_bits(folder, wanted):
    chex.assert_trees_all_equal(stored_tensors(folder), wanted, strict=True)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_loading_and_exporting_gives_back_the_checkpoint(source, out, dtype):
    tensors = in_bfloat16(llama_tensors()) | {DOWN: llama_tensors()[DOWN]}
    tensors["model.rotary_emb.inv_freq"] = np.arange(3, dtype=np.float32)  # Loading skips it.
    write_llama(source, {"torch_dtype": "bfloat16"}, tensors)
    kept = ["tokenizer.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    (source / "additional_chat_templates").mkdir()
    for name in [*kept, "generation_config.json", "modeling.py", "pytorch_model.bin"]:
        (source / name).write_text(json.dumps({"file": name}))

    js.export_model(js.load_model(source, dtype), out, like=source, shard_bytes=1500)
    assert_same_bits(out, tensors)
    assert config_of(out) == config_of(source)
    for name in [*kept, "generation_config.json"]:
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert not [*out.glob("*.py"), *out.glob("*.bin"), *out.glob(".*")]
    shards = [load_file(path) for path in out.glob("model-*-of-*.safetensors")]
    assert len(shards) > 2
    assert all(sum(x.nbytes for x in shard.values()) <= 1500 for shard in shards)
    assert len({path.stat().st_mode for path in out.glob("*.*")}) == 1
    chex.assert_trees_all_equal(js.load_model(out), js.load_model(source))


def test_a_small_update_is_rounded_only_if_a_dtype_is_given(source, out, tmp_path):
    tensors = in_bfloat16(llama_tensors())
    write_llama(source, {"torch_dtype": "bfloat16"}, tensors)
    model = js.load_model(source, "float32")
    model.layers[0].mlp.down.weight[...] *= 1 + 2**-12
    js.export_model(model, out, like=source)
    assert_same_bits(out, tensors | {DOWN: np.asarray(model.layers[0].mlp.down.weight[...])})
    assert (config_of(out)["dtype"], config_of(out).get("torch_dtype")) == ("float32", None)

    js.export_model(model, tmp_path / "small", like=source, dtype="bfloat16")
    assert_same_bits(tmp_path / "small", tensors)
    assert config_of(tmp_path / "small")["dtype"] == "bfloat16"


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=" ".join)
def test_every_stored_copy_of_a_tied_head_is_updated(source, out, names):
    tensors = llama_tensors()
    table = tensors.pop(EMBEDDING)
    write_llama(source, None, tensors | dict.fromkeys(names, table))
    model = js.load_model(source)
    model.embedding[...] *= 2
    js.export_model(model, out, like=source)
    assert_same_bits(out, tensors | dict.fromkeys(names, 2 * table))


@pytest.mark.parametrize("tied", [False, True])
def test_the_models_own_tying_holds(source, out, tmp_path, tied):
    apart = ({"tie_word_embeddings": False}, llama_tensors() | {HEAD: -llama_tensors()[EMBEDDING]})
    write_llama(source, *(apart if tied else ()))
    write_llama(tmp_path / "other", *(() if tied else apart))
    js.export_model(js.load_model(tmp_path / "other"), out, like=source)
    assert not config_of(out)["tie_word_embeddings"]
    table = llama_tensors()[EMBEDDING]
    assert_same_bits(out, llama_tensors() | {HEAD: table if tied else -table})


def test_a_quantised_source_is_widened(source, out):
    skipped, scale = "mtp.fc.weight", np.full((1, 1), 3, np.float32)
    narrow = llama_tensors()[DOWN].astype(jnp.float8_e4m3fn)
    quantised = {DOWN: narrow, f"{DOWN}_scale_inv": scale}
    config = {"quantization_config": {"quant_method": "fp8"}}
    write_llama(source, config, llama_tensors() | quantised)
    model = js.load_model(source)
    quantised |= {skipped: narrow, f"{skipped}_scale_inv": scale}
    write_llama(source, config, llama_tensors() | quantised)
    js.export_model(model, out, like=source)
    widened = dict.fromkeys((DOWN, skipped), 3 * narrow.astype(np.float32))
    assert_same_bits(out, llama_tensors() | widened)
    assert "quantization_config" not in config_of(out)


def test_adapters_are_merged_in_float32_or_written_alone(source, out, tmp_path):
    tensors = in_bfloat16(llama_tensors())
    write_llama(source, None, tensors)
    base = js.load_model(source, "bfloat16")
    model = random_lora(base, rank=2, alpha=0.001, targets=["k_proj", "down_proj"])
    js.export_model(model, out, like=source)
    merged, down = stored_tensors(out), model.layers[0].mlp.down.lora.parts["down_proj"]
    change = 0.0005 * np.asarray(down.b[...]) @ np.asarray(down.a[...])
    np.testing.assert_allclose(merged[DOWN] - tensors[DOWN].astype(np.float32), change, atol=3e-7)
    widened = {name for name, tensor in merged.items() if tensor.dtype == np.float32}
    assert widened == {DOWN, "model.layers.0.self_attn.k_proj.weight"}
    assert config_of(out)["dtype"] == "float32"

    js.export_model(model, tmp_path / "adapter", like=source, adapter_only=True)
    stated = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (stated["r"], stated["lora_alpha"]) == (2, 0.001)
    factors = stored_tensors(tmp_path / "adapter")
    assert np.array_equal(factors[f"base_model.model.{DOWN[:-7]}.lora_B.weight"], down.b[...])
    chex.assert_trees_all_close(js.load_model(tmp_path / "adapter"), js.load_model(out), atol=3e-7)


PLAIN = {
    "llama": {"eos": (3, 4), "rope_theta": 500.0, "rope_scaling": (0.5, 0.5)},
    "mistral": {"window": 4},
    "ministral": {"window": (4, None), "rope_scaling": (1.0, 0.3), "rope_magnitude": 1.1},
    "qwen2": {"qkv_bias": True, "tied_head": False},
    "qwen3": {"qk_norm": True},
}


@pytest.mark.parametrize("kind", PLAIN)
def test_a_model_is_written_as_the_plainest_family_that_computes_it(out, kind):
    model = tiny_model(**PLAIN[kind])
    js.export_model(model, out)
    assert config_of(out)["model_type"] == kind
    loaded = js.load_model(out)
    chex.assert_trees_all_equal(jax.tree.leaves(loaded), jax.tree.leaves(model))
    for name, value in PLAIN[kind].items():
        assert getattr(loaded.config, name) == pytest.approx(value)
    assert not (out / "tokenizer.json").exists()


def test_refusals(source, out, tmp_path):
    write_llama(source)
    model = js.load_model(source)
    with pytest.raises(ValueError, match=r"like must have the model's .* window of layer 0"):
        js.export_model(model.with_window(4), out, like=source)
    with pytest.raises(ValueError, match=r"family that transformers has; .* window of layer 0"):
        js.export_model(model.with_window(4, sinks=1), out)
    with pytest.raises(ValueError, match="revision must be None without like"):
        js.export_model(model, out, revision="main")
    with pytest.raises(ValueError, match="adapter_only needs a model with adapters"):
        js.export_model(model, out, adapter_only=True)
    with pytest.raises(ValueError, match="shard_bytes must be None"):
        js.export_model(random_lora(model), out, adapter_only=True, shard_bytes=10)
    js.save_model(model, saved := tmp_path / "saved")
    with pytest.raises(ValueError, match="like must be a checkpoint of transformers"):
        js.export_model(random_lora(model), out, like=saved, adapter_only=True)
    with pytest.raises(TypeError, match="model must be a Transformer"):
        js.export_model(None, out)
    assert not out.exists()
    with pytest.raises(FileExistsError, match="must be new or empty"):
        js.export_model(model, source, like=source)
    assert_same_bits(source, llama_tensors())


@pytest.mark.parametrize("step", ["save_file", "replace"])
def test_a_failed_export_leaves_nothing(out, monkeypatch, step):
    owner, calls = {"save_file": export_folder, "replace": os}[step], []

    def fail_the_third(*arguments, real=getattr(owner, step)):  # noqa: B008
        calls.append(arguments)
        assert not (out / "config.json").exists()
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, "full")
        real(*arguments)

    (out / ".jaxspec-saving").mkdir(parents=True)  # As a killed export leaves it.
    (out / ".jaxspec-saving/stale").touch()
    monkeypatch.setattr(owner, step, fail_the_third)
    with pytest.raises(OSError, match="No space left"):
        js.export_model(tiny_model(), out, shard_bytes=2000)
    assert not [*out.iterdir()]
