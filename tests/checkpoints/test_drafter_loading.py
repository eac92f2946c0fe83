"""What `load_drafter` makes of a checkpoint. `test_drafter_references.py` holds the logits."""

import argparse
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.cli import drafters
from tests.checkpoints.published_drafters import (
    LAYER,
    OFFSETS,
    VOCAB,
    WIDTH,
    write_dflash,
    write_eagle,
)
from tests.models.tiny import random_heads, tiny_model
from tests.tables import random_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = "eagle_aux_hidden_state_layer_ids"
EMBEDDING = "embed_tokens.weight"
MODELOPT = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "parallel_draft_heads_num_layers": 1,
}
QWEN3 = {"model_type": "qwen3", "head_dim": 8, "num_key_value_heads": 2}
HEAD_NORMS = {f"layers.0.self_attn.{x}_norm.weight": np.ones(8, np.float32) for x in "qk"}
DFLASH = {"target_layer_ids": [-1, 0, 1], "mask_token_id": 0}
SPECULATORS = dict.fromkeys(LAYER) | {"transformer_layer_config": LAYER}


def load(folder, **options):
    return js.load_drafter(folder, tiny_model(), **options)


@pytest.mark.parametrize(
    ("write", "changes", "features"),
    [
        (write_eagle, {"eagle_config": None}, (1, 5, 8)),
        (write_eagle, {"eagle_config": {IDS: [2, 6, 9]}}, (1, 5, 8)),
        (write_eagle, {"eagle_config": {IDS: [1, 6, 9]}}, (1, 6, 9)),
        (write_eagle, {"eagle_config": None, IDS: [1, 0, 12]}, (0, -1, 11)),
        (write_eagle, {"eagle_config": None, "target_layer_ids": [2, 6, 9]}, (2, 6, 9)),
        (write_eagle, {"eagle_config": MODELOPT | {IDS: [2, 6, 9]}}, (2, 6, 9)),
        (write_eagle, {"eagle_config": MODELOPT | {IDS: []}}, (1, 5, 8)),
        (write_dflash, {}, (-1, 0, 1)),
    ],
)
def test_each_way_to_number_layers(tmp_path, write, changes, features):
    drafter = js.load_drafter(write(tmp_path, **changes), tiny_model(num_layers=12))
    assert drafter.network.features == features
    assert drafter.target_layers == tuple(layer for layer in features if layer >= 0)


def test_target_layers_come_before_the_configs(tmp_path):
    assert load(write_eagle(tmp_path), target_layers=[1, 0, 1]).target_layers == (1, 0, 1)
    with pytest.raises(ValueError, match="target_layers must be within the target's 2 layers"):
        load(tmp_path, target_layers=[0, 1, 2])
    with pytest.raises(ValueError, match="target_layers must be a list"):
        load(tmp_path, target_layers=1)
    with pytest.raises(ValueError, match="pass target_layers"):
        js.load_drafter(write_eagle(tmp_path, eagle_config=None), random_model(0, VOCAB))


@pytest.mark.parametrize(
    ("write", "changes", "message"),
    [
        (write_eagle, {"vocab_size": 17}, "another target, whose vocabulary size is 17; .* 16"),
        (write_eagle, {"target_hidden_size": 8}, "another target, whose hidden size is 8"),
        (write_dflash, {"num_target_layers": 36}, "another target, whose number of layers is 36"),
        (write_eagle, {"eagle_config": {IDS: [0, 1, 3]}}, "within the target's 2 layers"),
        (write_eagle, {"eagle_config": {IDS: [0, 1]}}, r"fc.weight .* must have shape \(16, 32\)"),
        (write_eagle, {"eagle_config": {"use_aux_hidden_state": False}}, "state must be true"),
        (write_eagle, {"eagle_config": {"use_mtp_layernorm": True}}, "layernorm must be false"),
        (write_eagle, {"eagle_config": {"parallel_draft_step": 2}}, "step must be 1"),
        (write_eagle, {"prefix": "layers.0.", "num_hidden_layers": 3}, "lacks the tensor layers.1"),
        (write_eagle, {"fc_norm": True, "norm_before_fc": True}, "must not both be true"),
        (write_eagle, {"fc_norm": True}, "lacks the tensor fc_norm.0.weight"),
        (write_eagle, {"hidden_size": 8, "target_hidden_size": 16}, "lacks .* embed_tokens"),
        (write_eagle, {"tensors": {"d2t": None}}, "lacks the tensor d2t"),
        (write_eagle, {"tensors": {"d2t": OFFSETS + 3}}, "d2t .* must hold the offset"),
        (write_eagle, {"tensors": {"d2t": -np.arange(5)}}, "d2t .* must hold the offset"),
        (
            write_eagle,
            {"tensors": {"mask_hidden": np.ones(1)}},
            "no place for, such as mask_hidden",
        ),
        (write_eagle, {"speculators_model_type": "peagle"}, "one of eagle3, dflash, dspark"),
        (write_dflash, {"model_type": "gemma4_text"}, "model_type must be one of llama"),
        (write_dflash, {"dflash_config": {"target_layer_ids": [0]}}, "mask_token_id must be an id"),
        (write_eagle, {"architectures": ["PEagleDraftModel"]}, "other than P-EAGLE"),
        (write_dflash, {"dflash_config": {"projector_type": "domino"}}, "type must be null"),
        (write_dflash, {"block_size": 1}, "block_size must be from 2"),
        (
            write_dflash,
            SPECULATORS
            | {"speculators_model_type": "dspark", "markov_head_type": "rnn", "mask_token_id": 0}
            | {"aux_hidden_state_layer_ids": [1]},
            "markov_head_type must be one of vanilla",
        ),
    ],
)
def test_what_is_refused(tmp_path, write, changes, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, **changes))


def test_an_unknown_key_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="states shift_label = True"):
        load(write_dflash(tmp_path, shift_label=True))


@pytest.mark.parametrize("kind", ["llama", "phi3", "qwen3"])
def test_llamas_layer_under_a_config_copied_from_the_target(tmp_path, kind):
    copied = {"max_window_layers": 28, "sliding_window": 4, "use_sliding_window": False}
    config = load(write_eagle(tmp_path)).network.config
    assert load(write_eagle(tmp_path, model_type=kind, **copied)).network.config == config


def test_a_stored_embedding_tells_the_target_from_another_of_its_size(tmp_path):
    own, other = (np.asarray(tiny_model(seed).embedding[...]) for seed in (0, 1))
    load(write_eagle(tmp_path, {EMBEDDING: own + 0.2 * other}))
    load(write_eagle(tmp_path, {EMBEDDING: other}, embed_requires_grad=True))
    with pytest.raises(ValueError, match=r"another target, .* a different embedding"):
        load(write_eagle(tmp_path, {EMBEDDING: other}))


def test_a_pickle_is_not_opened(tmp_path):
    (write_eagle(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"never pickles.*run `python -c .*save_file"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("prefix", "count"), [("midlayer.", 2), ("midlayer.", 36), ("layers.0.", 2)]
)
def test_an_eagle_config_that_states_the_targets_depth(tmp_path, prefix, count):
    copied = {"num_hidden_layers": count, "layer_types": ["full_attention"] * count}
    assert load(write_eagle(tmp_path, prefix=prefix, **copied)).network.config.num_layers == 1


@pytest.mark.parametrize(
    ("changes", "feeds_back_norm", "head_reads_norm"),
    [
        ({}, False, True),
        ({"norm_output": True}, False, True),  # SpecForge.
        ({"norm_output": False}, False, False),
        ({"norm_output": True, "prefix": "layers.0."}, True, True),  # Exported for vLLM.
        ({"norm_output": False, "prefix": "layers.0."}, False, True),
        ({"norm_output": True, "_torchspec_version": "0.1.0"}, True, True),
    ],
)
def test_what_norm_output_means_to_each_writer(tmp_path, changes, feeds_back_norm, head_reads_norm):
    network, states = load(write_eagle(tmp_path, **changes)).network, jax.numpy.ones((1, WIDTH))
    assert network.norm_output == feeds_back_norm
    # States that are fed back normalised have been through the norm already.
    read = network.norm(states) if head_reads_norm and not feeds_back_norm else states
    wanted = read @ network.vocabulary.head[...].T
    np.testing.assert_allclose(network.own_logits(tiny_model(), states), wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "scale"),
    [
        ({}, 4),
        ({"dflash_config": DFLASH | {"input_embedding_scale": 0.5}}, 2),
        (
            SPECULATORS
            | {"speculators_model_type": "dflash", "dflash_config": None, "mask_token_id": 0}
            | {"aux_hidden_state_layer_ids": [0, 1, 2], "draft_vocab_size": VOCAB},
            1,
        ),
    ],
)
def test_only_z_labs_layout_takes_the_targets_scale_and_none_its_cap(tmp_path, changes, scale):
    target, plain = tiny_model(embedding_scale=4.0, logit_cap=0.5), tiny_model()
    network = js.load_drafter(write_dflash(tmp_path, **changes), target).network
    tokens, hidden = jax.device_put((np.arange(3), np.ones((1, WIDTH), np.float32)))
    embedded = network.vocabulary.embed(target, tokens) * network.config.embedding_scale
    np.testing.assert_array_equal(embedded, scale * plain.embed(tokens))
    np.testing.assert_array_equal(network.unbiased(target, hidden), plain.head(hidden))


@pytest.mark.parametrize(
    ("extra", "changes", "window", "causal"),
    [
        ({}, {}, None, False),
        ({"causal": True}, {}, None, True),
        ({}, {"layer_types": ["sliding_attention"], "sliding_window": 4}, (4,), True),
        (
            {"causal": False},
            {"layer_types": ["sliding_attention"], "sliding_window": 4},
            (4,),
            False,
        ),
        ({"use_swa": True, "swa_window_size": 3}, {"layer_types": ["full_attention"]}, (3,), False),
        ({"use_swa": True, "causal": True}, {"sliding_window": 4}, (4,), True),
    ],
)
def test_the_masks_of_dflash_config(tmp_path, extra, changes, window, causal):
    folder = write_dflash(tmp_path, HEAD_NORMS, **QWEN3, dflash_config=DFLASH | extra, **changes)
    network = load(folder).network
    assert (network.config.window, network.causal) == (window, causal)


@pytest.mark.parametrize(
    ("write", "sizes"), [(write_eagle, {}), (write_eagle, {"tree": 4}), (write_dflash, {})]
)
def test_a_round_keeps_the_targets_dtype(tmp_path, write, sizes):
    target = tiny_model(dtype="bfloat16")
    drafter = replace(js.load_drafter(write(tmp_path), target), length=1, **sizes)
    call = {"max_new_tokens": 4, "drafter": drafter}
    state = jax.eval_shape(lambda: js.init(jax.random.key(0), target, [[1, 2]], **call))
    after = jax.eval_shape(lambda state: js.step(state, target, drafter=drafter).state, state)
    assert jax.tree.leaves(after) == jax.tree.leaves(state)
    assert drafter.network.dtype == "bfloat16"


def test_our_own_heads_and_drafts(tmp_path):
    js.save_heads(random_heads(), tmp_path / "medusa")
    js.save_heads(random_heads(js.RecurrentHead), tmp_path / "recurrent")
    js.save_model(tiny_model(1), tmp_path / "draft")
    assert isinstance(load(tmp_path / "medusa"), js.MedusaDrafter)
    assert isinstance(load(tmp_path / "recurrent"), js.RecurrentDrafter)
    drafter = js.load_drafter(tmp_path / "draft", tiny_model(dtype="bfloat16"))
    assert (drafter.model.config, drafter.model.dtype) == (tiny_model().config, "bfloat16")
    with pytest.raises(ValueError, match="target_layers must be None"):
        load(tmp_path / "draft", target_layers=[0])


def test_bad_sizes_and_networks(tmp_path):
    eagle, block = load(write_eagle(tmp_path)), load(write_dflash(tmp_path))
    with pytest.raises(ValueError, match="length must be from 1 to 2"):
        replace(block, length=3)
    with pytest.raises(ValueError, match="tree must be from 2"):
        replace(eagle, tree=1)
    with pytest.raises(ValueError, match="paths applies only if tree is given"):
        replace(eagle, paths=3)
    with pytest.raises(TypeError, match="network must be an EagleNetwork or an MtpNetwork"):
        js.EagleDrafter(block.network)
    with pytest.raises(TypeError, match="network must be a BlockNetwork"):
        js.BlockDrafter(eagle.network)
    sequences, narrow = js.Sequences.start([[1]], 2), replace(block.network.config, width=8)
    with pytest.raises(ValueError, match="network must be made for this target"):
        eagle.init(random_model(0), sequences)
    network = jax.eval_shape(lambda: js.MtpNetwork(block.network.profile, narrow, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="network must be as wide as the target"):
        js.EagleDrafter(network).init(tiny_model(), sequences)


def test_the_command_line_sizes_each_kind(tmp_path):
    def built(flags=""):
        parser = argparse.ArgumentParser()
        drafters.add_arguments(parser)
        args = parser.parse_args(["--draft", str(tmp_path), *flags.split()])
        drafter = drafters.from_arguments(args, tiny_model(), js.load_model)
        return drafters.size_flag(drafter if flags else drafter.drafter, args)

    write_eagle(tmp_path)
    assert built() == "--draft-length 4"
    assert built("--draft-length 6 --draft-nodes 20") == "--draft-length 6 --draft-nodes 20"
    write_dflash(tmp_path)
    assert [built(), built("--draft-length 1")] == ["--draft-length 2", "--draft-length 1"]
    with pytest.raises(ValueError, match="--draft-length must be from 1 to 2"):
        built("--draft-length 3")
    with pytest.raises(ValueError, match="--draft-nodes needs"):
        built("--draft-nodes 3")
    for file in tmp_path.iterdir():
        file.unlink()
    js.save_heads(random_heads(), tmp_path)
    assert built("--draft-nodes 5") == "--draft-nodes 5"
