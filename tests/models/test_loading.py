"""Reading Hugging Face checkpoints, from small folders made here."""

import json
import sys

import chex
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxspec as js

LLAMA = {
    "model_type": "llama",
    "vocab_size": 10,
    "hidden_size": 24,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
}
EMBEDDING = "model.embed_tokens.weight"


def random_tensors(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def llama_tensors(head_dim=6):
    layer = {f"self_attn.{x}_proj": (4 * head_dim, 24) for x in "qkv"}
    layer |= {"self_attn.o_proj": (24, 4 * head_dim), "mlp.down_proj": (24, 8)}
    layer |= dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (8, 24))
    layer |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (24,))
    shapes = {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
    return random_tensors(shapes | {EMBEDDING: (10, 24), "model.norm.weight": (24,)})


@pytest.fixture
def load(tmp_path):
    def write_and_load(config=None, tensors=None, **options):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA | (config or {})))
        save_file(tensors or llama_tensors(), tmp_path / "model.safetensors")
        return js.load_model(tmp_path, **options)

    return write_and_load


def test_rope_settings_are_read_in_both_layouts(load):
    scaling = {"rope_type": "linear", "factor": 2}
    old = load({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}).config
    new = load({"rope_parameters": scaling | {"rope_theta": 500.0}}).config
    assert old == new
    assert (new.rope_theta, new.rope_scaling) == (500, (0.5, 0.5, 0.5))


def test_the_tied_flag_decides_the_head(load):
    with_head = llama_tensors() | {"lm_head.weight": np.ones((10, 24), np.float32)}
    hidden = jnp.ones((1, 24))
    for tensors in (llama_tensors(), with_head):
        logits = load(tensors=tensors).head(hidden)
        np.testing.assert_allclose(logits[0], tensors[EMBEDDING].sum(axis=1), atol=1e-5)
    np.testing.assert_allclose(load({"tie_word_embeddings": False}, with_head).head(hidden), 24)
    with pytest.raises(ValueError, match=r"lacks the tensor lm_head\.weight"):
        load({"tie_word_embeddings": False})


def test_a_stated_head_dim_wins(load):
    assert load({"head_dim": 8}, llama_tensors(8)).config.head_dim == 8
    assert load({"head_dim": None}).config.head_dim == 6


def test_eos_ids_come_from_both_files(load, tmp_path):
    assert load().eos == ()
    assert load({"eos_token_id": 2}).eos == (2,)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 9, 50256]}')
    assert load({"eos_token_id": 2}).eos == (2, 9)


def test_a_stated_sliding_window_is_used(load):
    assert load({"model_type": "mistral", "sliding_window": 5}).config.window == 5
    assert load({"model_type": "mistral", "sliding_window": None}).config.window is None
    norms = {f"model.layers.0.self_attn.{x}_norm.weight": np.ones(6, np.float32) for x in "qk"}
    qwen = {"model_type": "qwen3", "head_dim": 6, "sliding_window": 5, "max_window_layers": 0}
    for changes, window in [
        ({}, None),
        ({"use_sliding_window": True}, (5,)),
        ({"use_sliding_window": True, "layer_types": ["full_attention"]}, (None,)),
    ]:
        assert load(qwen | changes, llama_tensors() | norms).config.window == window


def test_the_shard_index_says_which_copy_to_read(tmp_path):
    tensors = llama_tensors()
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    save_file({EMBEDDING: tensors[EMBEDDING]}, tmp_path / "b.safetensors")
    for stale in ("a", "c"):
        save_file(tensors | {EMBEDDING: -tensors[EMBEDDING]}, tmp_path / f"{stale}.safetensors")
    shards = dict.fromkeys(tensors, "a.safetensors")
    shards |= {EMBEDDING: "b.safetensors", "model.norm.weight": "c.safetensors"}
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_array_equal(js.load_model(tmp_path).embedding[...], tensors[EMBEDDING])
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks b\.safetensors"):
        js.load_model(tmp_path)
    index.write_text(json.dumps({"weight_map": shards | {EMBEDDING: "../b.safetensors"}}))
    with pytest.raises(ValueError, match="must name files beside it"):
        js.load_model(tmp_path)


def test_gpt2_tensor_names_with_and_without_a_prefix(load):
    config = {"model_type": "gpt2", "n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": 6}
    layer = {"attn.c_attn": (4, 12), "attn.c_proj": (4, 4), "mlp.c_fc": (4, 16)}
    layer |= {"mlp.c_proj": (16, 4), "ln_1": (4,), "ln_2": (4,)}
    modules = {f"h.0.{name}": shape for name, shape in layer.items()} | {"ln_f": (4,)}
    bare = random_tensors(
        {"wte.weight": (10, 4), "wpe.weight": (6, 4)}
        | {f"{name}.weight": shape for name, shape in modules.items()}
        | {f"{name}.bias": shape[-1:] for name, shape in modules.items()}
    )
    buffers = {"h.0.attn.bias": np.ones((1, 1, 6, 6), bool), "h.0.attn.masked_bias": np.ones(())}
    prefixed = {f"transformer.{name}": tensor for name, tensor in (bare | buffers).items()}
    model = load(config, prefixed)
    chex.assert_trees_all_equal(model, load(config, bare))
    np.testing.assert_array_equal(model.layers[0].mlp.up.weight[...], bare["h.0.mlp.c_fc.weight"].T)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "mamba"}, {}, "model_type must be one of gpt2, llama, .*; got 'mamba'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, {}, "rope_type must be .*; got 'longrope'"),
        ({"rope_scaling": {"rope_type": "linear"}}, {}, "rope factor must be a number"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor must be 1.0; got 0.5"),
        ({"quantization_config": {"bits": 4}}, {}, "quantised checkpoints are not supported"),
        ({"hidden_size": None}, {}, "hidden_size is missing"),
        ({"hidden_act": "xielu"}, {}, "hidden_act must be one of .*; got 'xielu'"),
        ({"vocab_size": "10"}, {}, "vocab_size must be a positive integer, without quotes"),
        ({"vocab_size": 11}, {}, r"must have shape \(11, 24\) to fit its config; got \(10, 24\)"),
        ({}, {EMBEDDING: np.zeros((10, 24), np.int8)}, "got I8. Quantised"),
        ({}, {"model.layers.0.mlp.up_proj.bias": np.ones(8)}, "no place for, such as model.layers"),
    ],
)
def test_unsupported_checkpoints_are_refused(load, config, tensors, message):
    with pytest.raises(ValueError, match=message):
        load(config, llama_tensors() | tensors)


def test_damaged_and_missing_files_are_named(load, tmp_path):
    load()
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model\.safetensors, which may be damaged"):
        js.load_model(tmp_path)
    with pytest.raises(ValueError, match="must be a checkpoint's folder"):
        js.load_model(weights)
    weights.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="never pickles"):
        js.load_model(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        js.load_model(tmp_path)
    with pytest.raises(FileNotFoundError, match="is neither"):
        js.load_model(str(tmp_path / "absent"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(load, tmp_path, encoding):
    config = load().config
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=2), encoding, newline="\r\n")
    assert js.load_model(tmp_path).config == config


def test_a_hub_name_without_the_extra_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"jaxspec-decoding\[hf\]"):
        js.load_model("an-owner/a-model")


def test_dtypes(load):
    stored = {name: tensor.astype(jnp.bfloat16) for name, tensor in llama_tensors().items()}
    assert load(dtype="bfloat16").dtype == jnp.bfloat16
    np.testing.assert_array_equal(load(tensors=stored).embedding[...], stored[EMBEDDING])
    with pytest.raises(ValueError, match="dtype must be one of float32, bfloat16, float16"):
        load(dtype="int8")
    with pytest.raises(ValueError, match="float16 cannot hold the values of embedding"):
        load(tensors=stored | {EMBEDDING: np.full((10, 24), 1e5)}, dtype="float16")


def test_the_progress_bar_shows_when_asked(load, capsys):
    load()
    assert not capsys.readouterr().err
    load(progress=True)
    assert "Loading" in capsys.readouterr().err


def test_saving_never_replaces_another_kind_of_checkpoint(load, tmp_path):
    model = load()
    with pytest.raises(FileExistsError, match="save_model did not write"):
        js.save_model(model, tmp_path)
