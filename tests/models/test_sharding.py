"""Tensor-parallel loading. The devices are simulated, in a process of their own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxspec as js
from tests.models.random_weights import random_lora
from tests.models.tiny import extend, full_pass, reference_logits, tiny_hybrid, tiny_model


def check_on_eight_devices(folder):
    whole, tokens = js.load_model(folder), np.arange(12).reshape(2, 6)
    wanted = np.stack([reference_logits(whole, row) for row in tokens])

    def load(shape, kind):
        mesh = jax.make_mesh(shape, ("data", "model"), axis_types=(kind, kind))
        return js.load_model(folder, mesh=mesh)

    def pieces(array):
        return array.size // array.addressable_shards[0].data.size

    for kind in (AxisType.Explicit, AxisType.Auto):
        model = load((4, 2), kind)
        assert all(pieces(leaf) == leaf.ndim for leaf in jax.tree.leaves(model))
        cache = whole.init_cache(2, 8)
        compiled = extend.lower(model, cache, tokens, 6).compile()
        cache, logits = compiled(model, cache, tokens, 6)
        np.testing.assert_allclose(logits, wanted, atol=1e-5)

    # Automatic axes: the cache is cut by heads, and only the embedding is summed across devices.
    assert pieces(cache.keys[0]) == 2
    traffic = re.findall(r" (all-[\w-]+|collective-permute)\(", compiled.as_text())
    assert traffic == ["all-reduce"] + ["all-gather"] * 4

    layer = load((2, 4), AxisType.Auto).layers[0]  # Four devices cannot share two groups of heads.
    assert (pieces(layer.attention.qkv.weight[...]), pieces(layer.mlp.up.weight[...])) == (1, 4)

    # Experts are cut by their outputs, and a recurrent layer and its state by heads.
    js.save_model(tiny_hybrid(), folder)
    wanted = full_pass(tiny_hybrid(), tokens)
    for kind in (AxisType.Explicit, AxisType.Auto):
        model = load((4, 2), kind)
        cache, logits = extend(model, tiny_hybrid().init_cache(2, 8), tokens, 6)
        np.testing.assert_allclose(logits, wanted, atol=1e-4)
    experts, net = model.layers[0].experts, model.layers[0].delta_net
    cut = [part.weight[...] for part in (experts.up, experts.down, net.inputs, net.output)]
    assert [pieces(array) for array in (*cut, cache.states[0].matrices)] == [2] * 5

    # Adapters are cut as their weights are, whether they are added or loaded.
    policy = random_lora(whole, rank=3)
    js.save_model(policy, folder)
    for kind in (AxisType.Explicit, AxisType.Auto):
        model = load((4, 2), kind)
        added = js.add_lora(jax.random.key(0), model.without_lora(), 3)
        for mlp in (model.layers[0].mlp, added.layers[0].mlp):
            factors = jax.tree.leaves((mlp.up.lora, mlp.down.lora))
            assert [*map(pieces, factors)] == [1, 2] * 3
        _, logits = extend(model, whole.init_cache(2, 8), tokens, 6)
        np.testing.assert_allclose(logits, full_pass(policy, tokens), atol=1e-4)

    # So are quantised weights and their scales, whether they are loaded or made on the mesh.
    small = js.quantize(tiny_hybrid())
    js.save_model(small, folder)
    loaded, wanted = load((4, 2), AxisType.Explicit), full_pass(small, tokens)
    js.save_model(tiny_hybrid(), folder)
    for model in (loaded, js.quantize(load((4, 2), AxisType.Auto))):
        cut = model.embedding, model.layers[0].experts.up, model.layers[1].attention.qkv
        assert [*map(pieces, jax.tree.leaves(cut))] == [2] * 6
        _, logits = extend(model, small.init_cache(2, 8), tokens, 6)
        np.testing.assert_allclose(logits, wanted, atol=1e-4)


def test_a_sharded_model_gives_the_same_logits(tmp_path):
    js.save_model(tiny_model(num_layers=1), tmp_path)
    subprocess.run(
        [sys.executable, "-m", "tests.models.test_sharding", tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"},
        check=True,
    )


def test_bad_mesh(tmp_path):
    with pytest.raises(TypeError, match="mesh must be a"):
        js.load_model(tmp_path, mesh=jax.devices())
    with pytest.raises(ValueError, match=r"mesh_axis must be one of the mesh's, \('x',\)"):
        js.load_model(tmp_path, mesh=jax.make_mesh((1,), ("x",), axis_types=(AxisType.Auto,)))


if __name__ == "__main__":
    check_on_eight_devices(sys.argv[1])
