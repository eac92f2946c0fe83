"""Published FP8 and MXFP4 checkpoints keep their size, and compute what the widened ones do."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxspec as js
from jaxspec.checkpoints.weights import named_weights
from tests.checkpoints.families import logits_of, random_model
from tests.checkpoints.files import llama_tensors, random_tensors, stored_tensors, write_llama
from tests.models.tiny import full_pass, reference_logits

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENS, DOWN = np.arange(6)[None], "model.layers.0.mlp.down_proj.weight"
BY_BLOCK = {"quant_method": "fp8", "weight_block_size": [16, 5], "fmt": "e4m3"}


def compressed(**weights):
    weights = {"type": "float", "num_bits": 8, "symmetric": True} | weights
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
# The config; the outputs and inputs of a block; the scales' name and dtype.
FORMATS = {
    "block": (BY_BLOCK, (16, 5), "scale_inv", "float32"),
    "ue8m0": (BY_BLOCK | {"scale_fmt": "ue8m0"}, (16, 5), "scale_inv", "float8_e8m0fnu"),
    "ue8m0 as bytes": (BY_BLOCK | {"scale_fmt": "ue8m0"}, (16, 5), "scale_inv", "uint8"),
    "tensor": (STATIC | {"weight_block_size": None}, (99, 99), "scale_inv", "float32"),
    "tensor, for vLLM": (STATIC, (99, 99), "scale", "float32"),
    "compressed row": (compressed(strategy="channel"), (1, 99), "scale", "bfloat16"),
    "compressed tensor": (compressed(strategy="tensor"), (99, 99), "scale", "bfloat16"),
    "compressed block": (
        compressed(strategy="block", block_structure=[16, 5]),
        *((16, 5), "scale", "bfloat16"),
    ),
}


def in_fp8(block=(16, 5), suffix="scale_inv", dtype="float32", plain=()):
    """The stored tensors, and the widened ones. The last blocks are partial."""
    stored, wide, rng = llama_tensors(), llama_tensors(), np.random.default_rng(0)
    for key in [key for key in wide if "_proj" in key and not key.endswith(plain)]:
        outputs, inputs = wide[key].shape
        powers = rng.integers(-4, -1, (-(-outputs // block[0]), -(-inputs // block[1])))
        scales = 2.0**powers * (1.25 if "float32" in dtype else 1)
        stored[key] = wide[key].astype(jnp.float8_e4m3fn)
        by_entry = np.kron(scales, np.ones(block))[:outputs, :inputs]
        wide[key] = np.float32(stored[key].astype(float) * by_entry)
        scales = (powers + 127 if dtype == "uint8" else scales).astype(jnp.dtype(dtype))
        stored[f"{key}_{suffix}"] = scales.reshape(()) if scales.size == 1 else scales
        stored[key.replace("weight", "input_scale")] = np.ones(1, np.float32)
    return stored, wide


def narrow(model):
    """The projections that are held in 8 or 4 bits."""
    names = (name for name, x in named_weights(model).items() if x.dtype.itemsize == 1)
    return {name.split(".")[-3] for name in names}


@pytest.mark.parametrize("name", FORMATS)
def test_fp8_stays_in_8_bits_or_is_widened(tmp_path, name):
    config, *layout = FORMATS[name]
    stored, wide = in_fp8(*layout)
    write_llama(tmp_path / "fp8", {"quantization_config": config}, stored)
    write_llama(tmp_path / "wide", {}, wide)
    kept, wanted = js.load_model(tmp_path / "fp8"), js.load_model(tmp_path / "wide")
    assert narrow(kept) == {"qkv", "output", "up", "down"}
    logits = reference_logits(wanted, TOKENS[0])
    np.testing.assert_allclose(full_pass(kept, TOKENS)[0], logits, atol=2e-4)
    chex.assert_trees_all_equal(js.load_model(tmp_path / "fp8", widen=True), wanted, strict=True)

    js.save_model(kept, tmp_path / "saved")
    chex.assert_trees_all_equal(js.load_model(tmp_path / "saved"), kept, strict=True)
    js.export_model(kept, tmp_path / "export", like=tmp_path / "fp8")
    chex.assert_trees_all_equal(stored_tensors(tmp_path / "export"), wide)


def test_a_weight_is_widened_if_a_part_is_plain_or_an_adapter_is_merged(tmp_path):
    stored, _ = in_fp8(plain="v_proj.weight")
    write_llama(tmp_path, {"quantization_config": BY_BLOCK}, stored)
    (adapter := tmp_path / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    module = f"base_model.model.{DOWN.removesuffix('.weight')}"
    factors = {f"{module}.lora_A.weight": (2, 8), f"{module}.lora_B.weight": (24, 2)}
    save_file(random_tensors(factors), adapter / "adapter_model.safetensors")

    merged = js.load_model(tmp_path, adapter=adapter)
    apart = js.load_model(tmp_path, adapter=adapter, merge=False)
    assert (narrow(merged), narrow(apart)) == ({"output", "up"}, {"output", "up", "down"})
    np.testing.assert_allclose(full_pass(apart, TOKENS), full_pass(merged, TOKENS), atol=2e-4)
    with pytest.raises(TypeError, match="widen=True"):
        jax.eval_shape(jax.grad(lambda model: model(TOKENS).sum()), merged)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        (BY_BLOCK | {"weight_block_size": [16]}, "weight_block_size must be two positive integers"),
        (BY_BLOCK | {"weight_block_size": [8, 5]}, r"scale_inv .* must have shape \(\d+, \d+\)"),
        (compressed(strategy="group"), "strategy must be one of tensor, channel, block"),
        (compressed(strategy="channel", type="int"), "only FP8 weights are supported; got 'int'"),
        (compressed(strategy="tensor") | {"transform_config": {"a": 1}}, "rotated weights"),
        (BY_BLOCK, f"lacks the tensor {DOWN}_scale_inv"),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, config, message):
    stored, _ = in_fp8()
    del stored[f"{DOWN}_scale_inv"]
    write_llama(tmp_path, {"quantization_config": config}, stored)
    with pytest.raises(ValueError, match=message):
        js.load_model(tmp_path)


@pytest.mark.hub
def test_mxfp4_stays_in_4_bits_and_means_what_it_does_to_transformers(
    tmp_path, torch, transformers
):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    theirs, rng = random_model(torch, transformers, "gpt_oss"), np.random.default_rng(0)
    theirs.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, weight in theirs.named_parameters():
        if weight.ndim == 3:
            count, inputs, outputs = tensors.pop(name).shape
            blocks = rng.integers(256, size=(count, outputs, inputs // 32, 16), dtype=np.uint8)
            scales = rng.integers(120, 124, blocks.shape[:-1], np.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight.copy_(convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)))
    save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    kept, tokens = js.load_model(tmp_path), rng.integers(50, size=(1, 24))
    down = kept.layers[0].experts.down.weight
    assert 2 * down.values.nbytes == np.prod(down.shape)
    np.testing.assert_allclose(full_pass(kept, tokens), logits_of(torch, theirs, tokens), atol=1e-4)

    js.save_model(kept, tmp_path / "saved")
    chex.assert_trees_all_equal(js.load_model(tmp_path / "saved"), kept, strict=True)
    widened = {name: weight.numpy() for name, weight in theirs.state_dict().items()}
    for name, model in {"kept": kept, "wide": js.load_model(tmp_path, widen=True)}.items():
        js.export_model(model, tmp_path / name, like=tmp_path)
        chex.assert_trees_all_equal(stored_tensors(tmp_path / name), widened)
