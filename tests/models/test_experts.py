"""Both ways to run the chosen experts, against all of them in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.models.network.experts import Matrices, in_tiles, one_by_one

RNG = np.random.default_rng(0)
UP = Matrices(*(RNG.normal(size=shape).astype(np.float32) for shape in [(8, 3, 5), (8, 3)]))
DOWN = Matrices(RNG.normal(size=(8, 5, 3)).astype(np.float32), None)
SPREAD = np.argsort(RNG.random((13, 8)))[:, :2]
CHOICES = {
    "spread": SPREAD,
    "all alike": np.tile([7, 0], (13, 1)),
    # Tiles hold 8 rows, so this needs as many as there can be.
    "most tiles": np.array([[0, 1]] * 7 + [[0, 2], [0, 3], [1, 4], [1, 5], [6, 7], [6, 7]]),
    "one row": SPREAD[:1],
}


@functools.partial(jax.jit, static_argnums=0)
def run(way, rows, chosen, up, down):
    return way(rows, chosen, up, jax.numpy.tanh, down)


@pytest.mark.parametrize("way", [in_tiles, one_by_one])
@pytest.mark.parametrize("name", CHOICES)
def test_each_row_gets_its_experts(way, name):
    chosen = CHOICES[name]
    rows = RNG.normal(size=(len(chosen), 5)).astype(np.float32)
    inner = np.tanh(np.einsum("rd,efd->ref", rows, UP.weight) + UP.bias)
    wanted = np.take_along_axis(np.einsum("ref,edf->red", inner, DOWN.weight), chosen[..., None], 1)
    # An expert that nobody chose leaves no trace, not even as 0 * NaN.
    down = DOWN._replace(weight=DOWN.weight.copy())
    down.weight[np.setdiff1d(range(8), chosen)] = np.nan
    np.testing.assert_allclose(run(way, rows, chosen, UP, down), wanted, atol=1e-5)


@pytest.mark.parametrize("way", [in_tiles, one_by_one])
def test_a_step_holds_no_copy_of_the_experts(way):
    matrices = Matrices(jax.ShapeDtypeStruct((512, 512, 512), np.float32), None)
    compiled = run.lower(
        way, np.zeros((1, 512), np.float32), SPREAD[:1], matrices, matrices
    ).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 512**3 / 8


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_an_experts_gradient_is_summed_over_its_tiles_in_float32(monkeypatch, platform):
    monkeypatch.setattr("jaxspec.models.network.experts._LARGEST_TILE", 1)
    monkeypatch.setattr("jaxspec.models.network.experts._TILES_AT_ONCE", 2)
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    rows, ones = np.ones((1023, 1), "bfloat16"), np.ones((1, 1, 1), "bfloat16")

    def total(weight):
        matrices = Matrices(jnp.asarray(ones), None), lambda x: x, Matrices(weight, None)
        return in_tiles(jnp.asarray(rows), jnp.zeros((1023, 1), int), *matrices).sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(ones)
    assert (value, gradient.item()) == (1023, 1024)  # The nearest bfloat16.
