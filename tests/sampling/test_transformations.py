"""The steps under jit, vmap, scan and grad, and in batches of any make-up."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests import rows

KEY = jax.random.key(3)
LOGITS = np.random.default_rng(0).normal(size=(4, 200)).astype(np.float32)
PARAMS = js.SamplingParams([0.0, 0.7, 1.0, 1.5], [0, 20, 0, 5], [1.0, 0.9, 0.6, 1.0])


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_filters_are_mask_logits_with_one_field(self):
        for step, field, value in [
            (js.top_k, "top_k", 7),
            (js.top_p, "top_p", 0.4),
            (js.min_p, "min_p", 0.2),
        ]:
            wanted = js.mask_logits(LOGITS, js.SamplingParams(**{field: value}))
            assert 0 < np.isfinite(wanted).sum() < LOGITS.size
            chex.assert_trees_all_equal(self.variant(step)(LOGITS, value), wanted)

    @chex.variants(with_jit=True, without_jit=True)
    def test_sample(self):
        drawn = self.variant(js.sample)(KEY, LOGITS, PARAMS)
        chex.assert_shape([drawn.tokens, drawn.ok], (4,))
        chex.assert_type([drawn.tokens, drawn.ok], [jnp.int32, jnp.bool_])
        chex.assert_trees_all_equal(drawn, js.sample(KEY, LOGITS, PARAMS))


def test_vmap_over_requests_equals_the_batch(backend):
    keys = js.request_keys(KEY, 4)
    mapped = jax.vmap(lambda *a: js.sample(*a, backend=backend))(
        keys, LOGITS, PARAMS.broadcast((4,))
    )
    chex.assert_trees_all_equal(mapped, js.sample(KEY, LOGITS, PARAMS, backend=backend))


def test_scan_over_positions_equals_one_call(compiled_backend):
    keys, positions = js.request_keys(KEY, 4), jnp.arange(6)

    def step(_, position):
        return _, js.sample(
            keys, LOGITS, PARAMS, position=position, backend=compiled_backend
        ).tokens

    block = np.repeat(LOGITS[:, None], 6, axis=1)
    at_once = js.sample(
        keys, block, PARAMS, position=np.tile(positions, (4, 1)), backend=compiled_backend
    )
    chex.assert_trees_all_equal(jax.lax.scan(step, None, positions)[1].T, at_once.tokens)


def test_a_sweep_over_parameters_compiles_once():
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(js.sample, n=1))
    sweep = [(1, None, None), (0.5, 40, 0.9), (0, np.int64(3), 1), (np.float32(2), -1, 0)]
    tokens = [step(KEY, LOGITS, js.SamplingParams(*values)).tokens for values in sweep]
    chex.assert_trees_all_equal(tokens[2], tokens[3], LOGITS.argmax(1).astype(np.int32))


def test_asking_for_logprobs_changes_no_token(compiled_backend):
    logits, params, _ = rows.cases(4501, jnp.bfloat16)
    plain = js.sample(KEY, logits, params, backend=compiled_backend)
    detailed = js.sample(KEY, logits, params, logprobs=True, backend=compiled_backend)
    chex.assert_trees_all_equal(plain.tokens, detailed.tokens)


def test_a_row_does_not_depend_on_its_neighbours():
    keys, order = js.request_keys(KEY, 4), np.array([3, 1])
    part = jax.tree.map(lambda x: x[order], (keys, LOGITS, PARAMS.broadcast((4,))))
    chex.assert_trees_all_equal(
        js.sample(*part).tokens, js.sample(KEY, LOGITS, PARAMS).tokens[order]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 30, 60])  # Clusters of 8, 4 and 2 blocks, against 1.
@pytest.mark.parametrize(("size", "dtype"), [(131_072, "bfloat16"), (50_257, "float32")])
def test_on_the_kernels_neighbours_change_no_bit_of_a_row(batch, size, dtype):
    @jax.jit
    def run(keys, logits, params):
        drawn = js.sample(keys, logits, params, logprobs=True, backend="pallas")
        return drawn, js.sorted_candidates(logits, params, backend="pallas")

    logits, params, _ = rows.cases(size, jnp.dtype(dtype))
    inputs = js.request_keys(KEY, len(logits)), jnp.asarray(logits), params
    whole = jax.device_get(run(*inputs))
    order = np.random.default_rng(batch).permutation(len(logits))
    for part in order[: len(order) // batch * batch].reshape(-1, batch):
        inputs_part, wanted = jax.tree.map(lambda x, part=part: x[part], (inputs, whole))
        chex.assert_trees_all_equal(run(*inputs_part), wanted)


def test_gradients_hold_the_kept_set_fixed(compiled_backend):
    params, tokens = js.SamplingParams(0.5, top_k=3), LOGITS.argmax(1)

    def score(logits):
        return js.token_logprobs(logits, tokens, params, backend=compiled_backend).logprobs.sum()

    wanted = (np.eye(200)[tokens] - js.probs(LOGITS, params, backend=compiled_backend)) / 0.5
    np.testing.assert_allclose(jax.grad(score)(LOGITS), wanted, atol=1e-6)


def test_keys_of_every_kind():
    raw = js.sample(jax.random.PRNGKey(3), LOGITS).tokens
    chex.assert_trees_all_equal(raw, js.sample(KEY, LOGITS).tokens)
    wide = jax.random.split(jax.random.key(0, impl="rbg"), 4)
    chex.assert_trees_all_equal(
        js.sample(wide, LOGITS).tokens[2], js.sample(wide[2], LOGITS[2]).tokens
    )


def test_with_x64_enabled(compiled_backend):
    wanted = js.sample(KEY, LOGITS, PARAMS, logprobs=True, backend=compiled_backend)
    with jax.enable_x64(True):
        drawn = js.sample(KEY, LOGITS, PARAMS, logprobs=True, backend=compiled_backend)
    chex.assert_trees_all_equal_dtypes(drawn, wanted)
    chex.assert_trees_all_close(drawn, wanted, atol=1e-6)
