"""Reading Hugging Face checkpoints, from small folders made here."""

import dataclasses
import json
import sys
from contextlib import nullcontext

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxspec as js
from jaxspec.checkpoints import hf_weights
from tests.checkpoints.files import EMBEDDING, LLAMA, llama_tensors, random_tensors, write_llama

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEAD, INDEX = "lm_head.weight", "model.safetensors.index.json"


@pytest.fixture
def load(tmp_path):
    def write_and_load(config=None, tensors=None, **options):
        write_llama(tmp_path, config, tensors)
        return js.load_model(tmp_path, **options)

    return write_and_load


def test_rope_settings_are_read_in_both_layouts(load):
    scaling = {"rope_type": "linear", "factor": 2}
    old = load({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}).config
    new = load({"rope_parameters": scaling | {"rope_theta": 500.0}}).config
    assert old == new
    assert (new.rope_theta, new.rope_scaling) == (500, (0.5, 0.5, 0.5))


@pytest.mark.parametrize("tied", [True, False])
def test_the_tied_flag_with_each_set_of_tensors(load, tied):
    body = llama_tensors()
    table = body.pop(EMBEDDING)

    def tables(**stored):
        names = {"embedding": EMBEDDING, "head": HEAD}
        tensors = body | {names[name]: tensor for name, tensor in stored.items()}
        model = load({"tie_word_embeddings": tied}, tensors)
        head = model.head(jnp.eye(24)).T
        return model.config.tied_head, np.asarray(model.embedding[...]), np.asarray(head)

    np.testing.assert_equal(tables(embedding=table, head=table.copy()), (tied, table, table))
    other = table.copy()
    other[-1, -1] += 1
    with pytest.warns(UserWarning, match="the stored head is used") if tied else nullcontext():
        np.testing.assert_equal(tables(embedding=table, head=other), (False, table, other))
    for alone, absent in [("embedding", HEAD), ("head", EMBEDDING)]:
        with nullcontext() if tied else pytest.raises(ValueError, match=f"lacks .* {absent}"):
            np.testing.assert_equal(tables(**{alone: table}), (True, table, table))
    with pytest.raises(ValueError, match="lacks the tensor"):
        tables()


def test_an_adapter_is_reported(load, tmp_path):
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / file).touch()
    files = r"\(adapter_config.json, adapter_model.safetensors\)"
    with pytest.warns(UserWarning, match=f"{files} is not applied"):
        load()


def test_a_scaled_context_runs(load):
    yarn = {"max_position_embeddings": 64, "rope_scaling": {"type": "yarn", "factor": 4}}
    model = load(yarn)
    assert jax.eval_shape(model, np.zeros((1, 100), int)).shape == (1, 100, 10)
    for length in (16, 1000):
        changed = load(yarn, context_length=length)
        assert changed.config == dataclasses.replace(model.config, context_length=length)
    with pytest.raises(ValueError, match="context_length must be from 1 to 2147483647"):
        load(context_length=10**12)


def test_dynamic_scaling_keeps_to_its_original_length(load, tmp_path):
    config = {"model_type": "mistral", "sliding_window": 4, "max_position_embeddings": 64}
    assert load(config).context_length is None
    config["rope_scaling"] = {"type": "dynamic", "factor": 2}
    js.save_model(load(config), tmp_path / "saved")
    for folder in (tmp_path, tmp_path / "saved"):
        assert js.load_model(folder).context_length == 64
        with pytest.raises(ValueError, match=r"context_length must be at most 64, .*; got 65"):
            js.load_model(folder, context_length=65)


def test_long_rope_has_its_short_factors_unless_more_is_asked_for(load, tmp_path):
    rope = {"type": "longrope", "short_factor": [1, 1, 2], "long_factor": [1, 4, 8]}
    config = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
    config["rope_scaling"] = rope
    short, long = load(config), load(config, context_length=17)
    assert (short.context_length, short.config.rope_scaling) == (16, (1, 1, 0.5))
    assert (long.context_length, long.config.rope_scaling) == (17, (1, 0.25, 0.125))
    with pytest.raises(ValueError, match="context_length="):
        js.generate(jax.random.key(0), short, [[1] * 17], max_new_tokens=1)
    for target in (short, long):
        draft = js.load_drafter(tmp_path, target).model
        assert draft.config.rope_scaling == target.config.rope_scaling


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
    with pytest.warns(UserWarning, match="and the shards disagree"):
        np.testing.assert_array_equal(js.load_model(tmp_path).embedding[...], tensors[EMBEDDING])
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks b\.safetensors"):
        js.load_model(tmp_path)
    index.write_text(json.dumps({"weight_map": shards | {EMBEDDING: "../b.safetensors"}}))
    with pytest.raises(ValueError, match="must name files beside it"):
        js.load_model(tmp_path)


def test_a_head_that_the_index_leaves_out_is_still_used(tmp_path):
    tensors = llama_tensors()
    write_llama(tmp_path, tensors=tensors | {HEAD: -tensors[EMBEDDING]})
    (tmp_path / "model.safetensors").rename(tmp_path / "a.safetensors")
    (tmp_path / INDEX).write_text(
        json.dumps({"weight_map": dict.fromkeys(tensors, "a.safetensors")})
    )
    with pytest.warns(UserWarning, match=HEAD):
        np.testing.assert_array_equal(js.load_model(tmp_path).unembedding[...], -tensors[EMBEDDING])


def test_which_of_two_sets_of_weights_is_read(load, tmp_path):
    table, shard = llama_tensors()[EMBEDDING], "model-00001-of-00001.safetensors"
    save_file(llama_tensors() | {EMBEDDING: -table}, tmp_path / shard)
    with pytest.warns(UserWarning, match=r"both model\.safetensors and shards"):
        np.testing.assert_array_equal(load().embedding[...], table)
    np.testing.assert_array_equal(load({"transformers_weights": shard}).embedding[...], -table)


def test_weights_that_are_replaced_while_loading_are_not_mixed(load, tmp_path, monkeypatch):
    def read_then_replace(*arguments, read=hf_weights.HfWeights.read):
        weight = read(*arguments)
        save_file(llama_tensors(), tmp_path / "model.safetensors", {"step": "2"})
        return weight

    monkeypatch.setattr(hf_weights.HfWeights, "read", read_then_replace)
    with pytest.raises(OSError, match="was replaced while it was being read"):
        load()


@pytest.mark.parametrize("file", ["config.json", "generation_config.json", INDEX])
def test_json_nested_too_deeply(tmp_path, file):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    (tmp_path / file).write_text('{"a":' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(ValueError, match=f"{file} is nested too deeply"):
        js.load_model(tmp_path)


def test_gpt2_tensor_names_and_positions(tmp_path):
    def load(config, tensors, **options):
        (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": 10}))
        save_file(tensors, tmp_path / "model.safetensors")
        return js.load_model(tmp_path, **options)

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
    shorter = load(config, bare, context_length=4)
    np.testing.assert_array_equal(shorter.position_embedding[...], bare["wpe.weight"][:4])
    with pytest.raises(ValueError, match="context_length must be at most 6"):
        load(config, bare, context_length=7)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"model_type": "mamba"}, {}, "model_type must be one of .* gpt2, .*; got 'mamba'"),
        ({"rope_scaling": {"rope_type": "xpos"}}, {}, "rope_type must be .*; got 'xpos'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, {}, "short_factor must be a list of 3"),
        ({"rope_scaling": {"rope_type": "linear"}}, {}, "rope factor must be a number"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor must be 1.0; got 0.5"),
        ({"quantization_config": {"bits": 4}}, {}, "quantised checkpoints are not supported"),
        ({"num_hidden_layers": 10**6}, {}, "num_hidden_layers must be at most 65536"),
        ({"num_hidden_layers": 60_000}, {}, "its config calls for 60000, and it has 1"),
        ({"max_position_embeddings": 10**12}, {}, "max_position_embeddings must be at most"),
        ({"head_dim": 10**12}, {}, "head_dim must be at most"),
        ({"rms_norm_eps": 10**400}, {}, "cannot be used: int too large"),
        ({"transformers_weights": "../a.safetensors"}, {}, "file or index beside it"),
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


@pytest.mark.parametrize(
    ("stored", "wanted"), [("bfloat16",) * 2, ("float16",) * 2, ("float64", "float32")]
)
def test_an_accelerator_takes_the_dtype_of_the_stored_matrices(load, monkeypatch, stored, wanted):
    tensors = {
        name: tensor.astype(jnp.dtype(stored if tensor.ndim > 1 else "float32"))
        for name, tensor in llama_tensors().items()
    }
    for on_cpu, dtype in ((True, "float32"), (False, wanted)):
        monkeypatch.setattr("jaxspec.checkpoints.loading.on_cpu", lambda on_cpu=on_cpu: on_cpu)
        assert load(tensors=tensors).dtype == dtype
    assert load(tensors=tensors, dtype="float32").dtype == load().dtype == "float32"


def test_the_toys_are_float32_on_an_accelerator_too(monkeypatch):
    monkeypatch.setattr("jaxspec.checkpoints.loading.on_cpu", lambda: False)
    weights = jax.tree.leaves((js.toy_pair(), js.toy_heads(), js.toy_drafter("eagle").network))
    assert {weight.dtype.name for weight in weights} == {"float32"}


@pytest.mark.parametrize("read", [js.load_model, js.load_tokenizer, js.load_sampling_params])
def test_a_folder_has_no_revisions(tmp_path, read):
    with pytest.raises(ValueError, match="revision needs a hub name; got 'v2' for the folder"):
        read(tmp_path, revision="v2")


def test_the_progress_bar_shows_when_asked(load, capsys):
    load()
    assert not capsys.readouterr().err
    load(progress=True)
    assert "Loading" in capsys.readouterr().err


def test_saving_never_replaces_another_kind_of_checkpoint(load, tmp_path):
    model = load()
    with pytest.raises(FileExistsError, match="save_model did not write"):
        js.save_model(model, tmp_path)
