"""`choose`, with a stand-in for a kernel that its results give away."""

import jax
import jax.numpy as jnp
import pytest

from jaxspec.ops.backend import backend_scope, choose, insisting
from jaxspec.ops.layers.rowwise import Cuts, run_rowwise
from pallas_kernels.support import H100, assuming

pytestmark = pytest.mark.kernels


def kernel(x, *, power):
    return -(x**power)


def twin(x, *, power):
    return x**power


@pytest.fixture(autouse=True)
def _hopper():
    with assuming(H100):
        yield


def test_auto_follows_the_arrays():
    run = choose("auto", kernel, twin)
    traced = jax.jit(lambda x: run(x, power=2)).trace(3.0)
    for platform in ("cuda", "cpu"):
        program = traced.lower(lowering_platforms=(platform,)).as_text()
        assert ("negate" in program) == (platform == "cuda")


def test_an_unmet_need_takes_the_twin_or_is_named():
    needs = {"this": False, "what it has": True, "that": False}
    assert choose("auto", kernel, twin, needs=needs) is twin
    with pytest.raises(ValueError, match=r"cannot run: the kernel needs this and that\. Use"):
        choose("pallas", kernel, twin, needs=needs)
    assert choose("auto", kernel, twin, vocab_size=2**20 + 1) is twin


def test_a_model_s_kernel_gives_the_values_and_its_twin_the_tangents():
    def run(x, scale):
        operations = lambda x, scale: scale * kernel(x, power=2), lambda x, scale: scale * x**2
        return run_rowwise("pallas", *operations, (x, scale), needs={}, cuts=Cuts({}, "b"))

    x, scales = jnp.array([3.0]), jnp.array([1.0, 2.0])
    assert jax.value_and_grad(lambda x: run(x, 1.0)[0])(x) == (-9, 6)
    assert jax.jvp(lambda scale: run(x, scale), (1.0,), (1.0,)) == (-9, 9)
    assert jax.hessian(lambda x: run(x, 1.0)[0])(x) == 2
    assert jax.vmap(run, (0, None))(scales[:, None], 1.0).tolist() == [[-1], [-4]]
    assert jax.vmap(run, (None, 0))(x, scales).tolist() == [[-9], [-18]]


def test_a_scope_of_xla_holds_through_inner_scopes_and_leaves_pallas_alone():
    with backend_scope("xla"), backend_scope("auto"):
        assert choose("auto", kernel, twin) is twin
        assert choose("pallas", kernel, twin)(3, power=2) == -9
    with backend_scope("pallas"):
        assert choose("auto", kernel, twin) is not twin
        assert choose("auto", kernel, twin, needs={"this": False}) is twin


def test_insisting_leaves_no_twin():
    with insisting(), pytest.raises(ValueError, match="the kernel needs this"):
        choose("auto", kernel, twin, needs={"this": False})
