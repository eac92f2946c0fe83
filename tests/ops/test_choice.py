"""`choose`, with a stand-in for a kernel that its results give away."""

import jax
import jax.numpy as jnp
import pytest

from jaxspec.ops.backend import backend_scope
from jaxspec.ops.choice import choose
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


@pytest.mark.parametrize(("by_twin", "sign"), [(False, -1), (True, 1)])
def test_derivatives_and_vmap_are_the_twins_if_asked(by_twin, sign):
    def run(x):
        return choose("pallas", kernel, twin, transforms_by_twin=by_twin)(x, power=2)

    assert run(3.0) == -9
    assert jax.grad(run)(3.0) == sign * 6
    assert jax.vmap(run)(jnp.array([3.0])) == sign * 9


def test_a_scope_of_xla_holds_through_inner_scopes_and_leaves_pallas_alone():
    with backend_scope("xla"), backend_scope("auto"):
        assert choose("auto", kernel, twin) is twin
        assert choose("pallas", kernel, twin)(3, power=2) == -9
    with backend_scope("pallas"):
        assert choose("auto", kernel, twin) is not twin
        assert choose("auto", kernel, twin, needs={"this": False}) is twin
