"""The backward pass of attention over packed rows, against a float64 reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.packing import Groups, Packing
from jaxspec.ops.layers.rowwise import kernels
from jaxspec.ops.layers.xla.attention_backward import Prepared
from pallas_kernels.support import H100, assuming, interpreting, obstacle, target
from tests.models.random_weights import random_model, small_config

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(not target().has_wgmma, reason="these kernels need Hopper"),
]


def packed(lengths, shared, streams=1):
    """Rows that each have `shared` tokens in common with the one before."""
    width = max(lengths)
    tokens = np.arange(len(lengths) * width).reshape(-1, width)
    for row, count in enumerate(shared, 1):
        tokens[row, :count] = tokens[row - 1, :count]
    pack = jax.jit(Packing.of, static_argnums=(2, 3))
    return jax.device_get(pack(tokens, np.array(lengths), Groups(1, width), streams))


def visible(packing, stream):
    """`[N, N]`: whether one row holds both slots, and the second is no later."""
    size = packing.tokens.shape[1]
    seen = np.zeros((size, size), bool)
    for slots, length in zip(packing.slots[stream], packing.lengths[stream], strict=True):
        seen[np.ix_(slots[:length], slots[:length])] |= np.tri(length, dtype=bool)
    return seen


def reference(query, key, value, cotangent, seen, scale):
    """The output and the three gradients, for one stream."""
    group = query.shape[1] // key.shape[1]
    query, cotangent = (np.float64(x).swapaxes(0, 1) for x in (query, cotangent))
    keys, values = (np.float64(x).swapaxes(0, 1).repeat(group, axis=0) for x in (key, value))
    weights = np.exp(scale * query @ keys.mT) * seen
    weights /= np.maximum(weights.sum(axis=-1, keepdims=True), 1e-300)
    moved = cotangent @ values.mT
    slopes = scale * weights * (moved - (weights * moved).sum(axis=-1, keepdims=True))
    shared = slopes.mT @ query, weights.mT @ cotangent
    summed = (x.reshape(-1, group, *x.shape[1:]).sum(axis=1) for x in shared)
    return [x.swapaxes(0, 1) for x in (weights @ values, slopes @ keys, *summed)]


def check(packing, heads, key_heads, head_dim, dtype=jnp.bfloat16):
    rng, scale = np.random.default_rng(0), head_dim**-0.5
    query, key, value, cotangent = arrays = [
        rng.standard_normal((*packing.tokens.shape, count, head_dim)).astype(dtype)
        for count in (heads, key_heads, key_heads, heads)
    ]
    streams = (
        reference(*(x[stream] for x in arrays), visible(packing, stream), scale)
        for stream in range(len(query))
    )
    output, *wanted = map(np.stack, zip(*streams, strict=True))
    given = Prepared(query, None, key, value, None), output.astype(dtype), cotangent, packing
    with interpreting(obstacle(1) is not None):
        got = jax.jit(lambda *given: kernels().attention_backward(*given, scale))(*given)
    for ours, theirs in zip(jax.tree.leaves(got), wanted, strict=True):
        np.testing.assert_allclose(np.float64(ours), theirs, atol=0.01 * np.abs(theirs).max())


def test_rows_that_share_a_prefix_get_the_references_gradients():
    """Small enough for the interpreter. Rows part inside tiles, and the last tile is unused."""
    check(packed([70, 60, 50], [30, 0]), heads=2, key_heads=1, head_dim=16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("heads", [(8, 2, 128), (3, 3, 64), (6, 2, 80)], ids=str)
def test_long_groups_get_the_references_gradients(heads, dtype):
    packing = packed([700, 512, 333, 1, 640, 700, 64, 0], [300, 300, 0, 0, 128, 64, 0], streams=2)
    check(packing, *heads, dtype)


def test_a_tile_visits_just_the_tiles_that_it_sees():
    from pallas_kernels.layers.attention_backward.forest import TILE, Forest

    packing = packed([400, 400, 400, 150, 400, 400], [100, 100, 100, 0, 200])
    seen = visible(packing, 0)
    by_tile = seen.reshape(len(seen) // TILE, TILE, -1, TILE).any(axis=(1, 3))
    forest = jax.jit(lambda packing: Forest.of(packing.ends[0]))(packing)
    before = jax.jit(Forest.seen_before)
    for tile, wanted in enumerate(by_tile):
        visited = [tile + 1]
        for _ in range(forest.seen[tile]):
            visited.append(int(before(forest, visited[-1], tile)))
        assert visited[:0:-1] == np.flatnonzero(wanted).tolist()


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_the_kernels_heed_the_backend(backend):
    model = random_model(small_config(24, 16, 1, 16, num_layers=1))
    tokens = np.zeros((1, 600), np.int32)

    def total(model):
        return js.score(model, tokens, tokens, backend=backend).logprobs.sum()

    with assuming(H100):
        program = str(jax.make_jaxpr(jax.grad(total))(model))
    assert ("jaxspec_keygrad" in program) == (backend == "auto")
