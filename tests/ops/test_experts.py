"""Both ways in which XLA runs the chosen experts, against all of them in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.ops.layers.parts import Projection
from jaxspec.ops.layers.xla.experts import in_tiles, one_by_one

RNG = np.random.default_rng(0)
WEIGHT, BIAS = (RNG.normal(size=shape).astype(np.float32) for shape in [(8, 3, 5), (8, 3)])
SPREAD = np.argsort(RNG.random((13, 8)))[:, :2]
CHOICES = {
    "spread": SPREAD,
    "all alike": np.tile([7, 0], (13, 1)),
    # Tiles hold 8 rows, so this needs as many as there can be.
    "most tiles": np.array([[0, 1]] * 7 + [[0, 2], [0, 3], [1, 4], [1, 5], [6, 7], [6, 7]]),
    "one row": SPREAD[:1],
}


@pytest.mark.parametrize("way", [in_tiles, one_by_one])
@pytest.mark.parametrize("name", CHOICES)
def test_each_row_gets_its_experts(way, name):
    chosen, weight = CHOICES[name], WEIGHT.copy()
    # An expert that nobody chose leaves no trace, not even as 0 * NaN.
    weight[np.setdiff1d(range(8), chosen)] = np.nan
    for inputs_of_a_row in (1, 2):
        inputs = RNG.normal(size=(len(chosen), inputs_of_a_row, 5)).astype(np.float32)
        wanted = (WEIGHT[chosen] * inputs[:, :, None]).sum(axis=-1) + BIAS[chosen]
        got = jax.jit(way)(inputs, chosen, Projection(weight, BIAS))
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("way", [in_tiles, one_by_one])
def test_a_step_holds_no_copy_of_the_experts(way):
    experts = Projection(jax.ShapeDtypeStruct((512, 512, 512), np.float32))
    compiled = jax.jit(way).lower(np.zeros((1, 1, 512), np.float32), SPREAD[:1], experts).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 512**3 / 8


@pytest.mark.parametrize("on_cpu", [True, False])
def test_an_experts_gradient_is_summed_over_its_tiles_in_float32(monkeypatch, on_cpu):
    monkeypatch.setattr("jaxspec.ops.layers.xla.experts._LARGEST_TILE", 1)
    monkeypatch.setattr("jaxspec.ops.layers.xla.experts._TILES_AT_ONCE", 2)
    monkeypatch.setattr("jaxspec.ops.layers.xla.experts.on_cpu", lambda: on_cpu)

    def total(weight):
        inputs, chosen = jnp.ones((1023, 1, 1), "bfloat16"), jnp.zeros((1023, 1), int)
        return in_tiles(inputs, chosen, Projection(weight)).sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(np.ones((1, 1, 1), "bfloat16"))
    assert (value, gradient.item()) == (1023, 1024)  # The nearest bfloat16.
