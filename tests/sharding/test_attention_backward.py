"""The kernel of attention's backward pass runs on each device's streams and heads."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.core.packing import Groups, Packing
from jaxspec.ops.layers import packed_attention
from jaxspec.ops.layers.operands import HeadSettings
from jaxspec.ops.layers.xla.attention_backward import attention_backward
from pallas_kernels.support import H100, assuming
from tests.sharding.layouts import AUTO

pytestmark = pytest.mark.sharding


def test_each_device_gets_its_share_and_the_gradient_is_that_of_one(monkeypatch, kernels_supported):
    """The twin stands in for the kernel, which cannot be interpreted on a mesh."""
    rng, settings, shapes = np.random.default_rng(0), HeadSettings(0.3), []

    def kernel(prepared, output, cotangent, packing, scale):
        shapes.append(prepared.query.shape)
        return attention_backward(prepared, output, cotangent, packing, settings, None)

    fake = types.SimpleNamespace(attention_backward=kernel)
    monkeypatch.setattr(packed_attention, "kernels", lambda: fake)

    def gradient(backend, tokens, groups, output):
        packing = Packing.of(tokens, jnp.array([32, 9, 20, 32]), Groups(1, 32), streams=2)
        arguments = ((groups, None, None), settings), packing
        part = ((groups, None, None), settings), jax.tree.map(lambda _: None, packing)
        options = {"window": None, "backend": backend}
        return jax.tree.leaves(
            packed_attention._backward(arguments, part, output, output, **options)
        )

    heads = [jnp.bfloat16(rng.standard_normal((2, 64, *shape))) for shape in ((4, 4, 8), (8, 8))]
    tokens, run = rng.integers(9, size=(4, 32)), jax.jit(gradient, static_argnums=0)
    split = jax.device_put(heads, jax.NamedSharding(AUTO.mesh, jax.P("data", None, "model")))
    with assuming(H100):
        got = run("pallas", AUTO.place(tokens), *split)
    assert shapes[-1] == (1, 64, 2, 8)
    np.testing.assert_allclose(np.float32(got), np.float32(run("xla", tokens, *heads)), atol=0.05)
