import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests import oracle, rows
from tests.stats import assert_distribution

KEY, DRAWS = jax.random.key(11), 200_000
P, Q = np.float32([0.1, 0.5, 0.4]), np.float32([0.6, 0.35, 0.05])
NAN = np.nan


def chain(row, length, batch=DRAWS):
    return jnp.broadcast_to(jnp.asarray(row), (batch, length, len(row)))


def sample_drafts(logits, params=None, **options):
    """With the very key that will verify them."""
    slots = range(logits.shape[1])
    draws = [js.sample(KEY, logits[:, j], params, position=j, **options).tokens for j in slots]
    return jnp.stack(draws, axis=1)


def certain(tokens, size=5):
    """Logits that leave no choice."""
    return np.where(np.eye(size)[np.array(tokens)] > 0, 0, -np.inf).astype(np.float32)


def test_every_slot_follows_the_target_and_acceptance_is_optimal(compiled_backend):
    draft = chain(np.log(Q), 2)
    tokens = sample_drafts(draft, backend=compiled_backend)
    verdict = js.accept_drafts(KEY, chain(np.log(P), 3), tokens, draft, backend=compiled_backend)
    emitted, rate = np.asarray(verdict.tokens), np.minimum(P, Q).sum(dtype=np.float64)
    for slot in range(3):
        assert_distribution(emitted[emitted[:, slot] >= 0, slot], P)
    assert_distribution(verdict.num_accepted, [1 - rate, rate * (1 - rate), rate**2])


def test_whole_sequences_with_one_key_for_everything(compiled_backend):
    target, draft = chain(np.log(P), 3), chain(np.log(Q), 2)
    text, length = np.zeros((DRAWS, 9), int), np.zeros(DRAWS, np.int32)
    for _ in range(3):
        options = {"backend": compiled_backend}
        draws = [js.sample(KEY, draft[:, j], position=length + j, **options).tokens for j in (0, 1)]
        verdict = js.accept_drafts(
            KEY, target, np.stack(draws, 1), draft, position=length, **options
        )
        np.put_along_axis(text, length[:, None] + np.arange(3), np.asarray(verdict.tokens), axis=1)
        length = length + np.asarray(verdict.num_emitted)
    assert_distribution(text[:, :3] @ [9, 3, 1], np.einsum("i,j,k->ijk", P, P, P))


@pytest.mark.parametrize("mask_first", [False, True])
def test_filters_by_both_routes(compiled_backend, mask_first):
    row = np.float32([2, 1.5, 1.5, 1, 0, -1, 1.5, 0.5])
    setting, options = (0.8, 6, 0.8, 0.05), {"backend": compiled_backend}
    params, target, draft = js.SamplingParams(*setting), chain(row, 2), chain(-row / 4, 1)
    if mask_first:
        target, draft = (js.mask_logits(x, params, **options) for x in (target, draft))
        params = params.without_filters()
    tokens = sample_drafts(draft, params, **options)
    verdict = js.accept_drafts(KEY, target, tokens, draft, params, **options)
    assert_distribution(verdict.tokens[:, 0], oracle.probs(row, *setting))
    assert 0.02 < verdict.num_accepted.mean() < 0.98


@pytest.mark.parametrize("draft_size", [300, 700])
def test_a_draft_of_another_width_dtype_and_parameters(compiled_backend, draft_size):
    row, batch = rows.kinds_of_row(700)["flat"], 5_000 if compiled_backend == "xla" else DRAWS
    draft_row = (row + rows.kinds_of_row(700, seed=1)["flat"] / 2)[:draft_size]
    target, draft = (
        chain(row.astype(jnp.bfloat16), 2, batch),
        chain(np.float16(draft_row), 1, batch),
    )
    params, draft_params = js.SamplingParams(top_p=0.9), js.SamplingParams(1.4, top_k=60)
    options = {"backend": compiled_backend}
    tokens = sample_drafts(draft, draft_params, vocab_size=min(draft_size, 601), **options)
    verdict = js.accept_drafts(
        KEY, target, tokens, draft, params, draft_params=draft_params, vocab_size=601, **options
    )
    assert verdict.ok.all()
    assert_distribution(verdict.tokens[:, 0], oracle.probs(target[0, 0, :601], top_p=0.9))


@pytest.mark.gpu
@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_full_vocabulary_in_clusters_and_out(top_p):
    row = rows.kinds_of_row(50_257)["clustered"].astype(jnp.bfloat16)
    draft_row = (row + rows.kinds_of_row(50_257, seed=1)["flat"] / 2).astype(jnp.bfloat16)
    params = js.SamplingParams(1.6, top_p=top_p)

    @jax.jit
    def run(keys, position):
        target, draft = chain(row, 2, len(keys)), chain(draft_row, 1, len(keys))
        tokens = js.sample(keys, draft[:, 0], params, position=position).tokens[:, None]
        return js.accept_drafts(keys, target, tokens, draft, params, position=position)

    keys = js.request_keys(KEY, 2048)
    firsts = [run(keys, position).tokens[:, 0] for position in range(200)]
    assert_distribution(np.array(firsts), oracle.probs(row, 1.6, top_p=top_p))
    for position in range(20):
        few = jax.tree.map(lambda x: x[:5], run(keys, position))
        chex.assert_trees_all_equal(run(keys[:5], position), few)


def test_a_mismatch_by_id_emits_the_target_draw(compiled_backend):
    target, zeros = chain([0.0, 0.0], 2), jnp.zeros((DRAWS, 1), int)
    verdict = js.accept_drafts(KEY, target, zeros, position=5, backend=compiled_backend)
    assert_distribution(verdict.tokens[:, 0], [0.5, 0.5])
    plain = js.sample(KEY, target[:, 0], position=5, backend=compiled_backend)
    chex.assert_trees_all_equal(verdict.tokens[:, 0], plain.tokens)
    chex.assert_trees_all_equal(verdict.num_accepted, 1 - plain.tokens)


def test_each_row_chooses_its_rule(compiled_backend):
    by_id, draft = np.arange(DRAWS) % 2 == 0, chain(np.log(Q), 1)
    tokens = jnp.where(by_id[:, None], 2, sample_drafts(draft))
    verdict = js.accept_drafts(
        KEY, chain(np.log(P), 2), tokens, draft, by_id=by_id, backend=compiled_backend
    )
    for half, rate in [(by_id, P[2]), (~by_id, np.minimum(P, Q).sum())]:
        assert_distribution(verdict.tokens[half, 0], P)
        assert_distribution(verdict.num_accepted[half], [1 - rate, rate])


def test_a_draft_equal_to_the_target_is_always_accepted(compiled_backend):
    logits, params, _ = rows.cases(1001, jnp.bfloat16)
    target = jnp.repeat(logits[:, None], 5, axis=1)
    tokens = sample_drafts(target[:, :4], params, backend=compiled_backend)
    verdict = js.accept_drafts(KEY, target, tokens, target[:, :4], params, backend=compiled_backend)
    assert np.all(verdict.ok & (verdict.num_accepted == 4))


def test_logprobs_are_the_targets(backend):
    logits, params, _ = rows.cases(300, jnp.bfloat16, stride=47)
    target = jnp.stack([logits, logits[:, ::-1]], axis=1)
    tokens = sample_drafts(target[:, :1], params).at[0].add(1)
    verdict = js.accept_drafts(
        KEY, target, tokens, target[:, :1], params, logprobs=True, backend=backend
    )
    by_id = js.accept_drafts(KEY, target, tokens, None, params, logprobs=True)
    for result in (verdict, by_id):
        wanted = js.token_logprobs(target, result.tokens, params)
        for name, values in vars(wanted).items():
            np.testing.assert_allclose(getattr(result, name), values, atol=1e-5)


def test_a_constant_threshold(backend):
    target, draft = chain(np.log([0.5, 0.3, 0.2]), 2, 4), chain(np.log([0.2, 0.3, 0.5]), 1, 4)
    draft = draft.at[3].set(target[3, :1])
    verdict = js.accept_drafts(
        KEY, target, [[2]] * 4, draft, threshold=[0.39, 0.41, 1, 1], backend=backend
    )
    # The residual is (1, 0, 0), and in the last row it is empty.
    assert verdict.num_accepted.tolist() == [1, 0, 0, 0]
    assert verdict.tokens[:3, 0].tolist() == [2, 0, 0]
    assert verdict.ok.all()
    unweighted = js.accept_drafts(KEY, target, [[1]] * 4, threshold=[0.29, 0.31, 1, 1])
    assert unweighted.num_accepted.tolist() == [1, 0, 0, 0]
    assert 1 not in unweighted.tokens[1:, 0]


def run_traced(backend, by_probability, target, tokens, count, draft=None, active=None):
    draft = certain(np.clip(tokens, 0, 4)) if draft is None else draft
    arguments = KEY, target, np.int32(tokens), draft if by_probability else None, None, count
    return jax.jit(js.accept_drafts, static_argnames="backend")(
        *arguments, active=np.array(active or [True] * 6), backend=backend
    )


@pytest.mark.parametrize("by_probability", [True, False])
def test_counts_bonus_tokens_and_inactive_rows(backend, by_probability):
    target = certain([[1, 2, 3]] * 6)
    target[5] = NAN
    tokens = [[1, 2], [1, 2], [1, 2], [1, 4], [0, 2], [1, 2]]
    verdict = run_traced(
        backend,
        by_probability,
        target,
        tokens,
        np.int32([2, 1, 0, 2, 2, 2]),
        active=[True] * 5 + [False],
    )
    wanted = [[1, 2, 3], [1, 2, -1], [1, -1, -1], [1, 2, -1], [1, -1, -1], [-1, -1, -1]]
    assert verdict.tokens.tolist() == wanted
    assert verdict.path.tolist() == np.where(np.array(wanted) < 0, -1, [0, 1, 2]).tolist()
    assert verdict.num_accepted.tolist() == [2, 1, 0, 1, 0, 0]
    assert verdict.num_emitted.tolist() == [3, 2, 1, 2, 1, 0]
    assert verdict.ok.all()


@pytest.mark.parametrize("by_probability", [True, False])
def test_only_nodes_that_are_reached_flag_a_row(backend, by_probability):
    target = certain([[1, 2, 3]] * 6)
    target[0, 1], target[1, 1:] = NAN, NAN
    tokens = [[1, 2], [0, 2], [1, 5], [1, -7], [0, 99], [1, 2]]
    verdict = run_traced(backend, by_probability, target, tokens, np.int32([2, 2, 2, 1, 2, 3]))
    assert verdict.ok.tolist() == [False, True, False, True, True, False]
    assert verdict.num_accepted.tolist() == [1, 0, 1, 1, 0, 0]
    last = np.asarray(verdict.tokens)[np.arange(6), verdict.num_accepted]
    assert np.all((last >= 0) & (last < 5))


def test_invalid_draft_logits_flag_a_row_where_they_are_used(backend):
    draft = certain([[1, 2]] * 6)
    draft[:, 1] = NAN
    target, count = certain([[1, 2, 3]] * 6), np.int32([2, 1, 0] * 2)
    verdict = run_traced(backend, True, target, [[1, 2]] * 6, count, draft)
    assert verdict.ok.tolist() == [False, True, True] * 2
    assert verdict.tokens[1].tolist() == [1, 2, -1]


def test_no_drafts_is_plain_sampling():
    logits = chain(np.log(P), 1, 50)
    verdict = js.accept_drafts(KEY, logits, np.zeros((50, 0), int), logits[:, :0])
    chex.assert_trees_all_equal(verdict.tokens[:, 0], js.sample(KEY, logits[:, 0]).tokens)


def test_under_vmap_and_scan(compiled_backend):
    target, draft, keys = chain(np.log(P), 3, 40), chain(np.log(Q), 2, 40), js.request_keys(KEY, 40)
    tokens = sample_drafts(draft)

    def step(_, position):
        def accept(*arguments):
            return js.accept_drafts(*arguments, position=position, backend=compiled_backend)

        return _, (
            accept(KEY, target, tokens, draft),
            jax.vmap(accept)(keys, target, tokens, draft),
        )

    batched, mapped = jax.lax.scan(step, None, jnp.arange(2))[1]
    chex.assert_trees_all_equal(batched, mapped)
    assert np.any(batched.tokens[0] != batched.tokens[1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target_logits": np.zeros(5)}, ValueError, r"target_logits must have shape \[B, K \+ 1"),
        ({"draft_tokens": [[1, 2, 3]]}, ValueError, "draft_tokens must have one slot fewer"),
        ({"draft_tokens": [[1.0, 2.0]]}, TypeError, "draft_tokens must hold integers"),
        (
            {"draft_logits": np.zeros((1, 3, 5))},
            ValueError,
            "draft_logits must have one slot fewer",
        ),
        ({"num_drafts": 3}, ValueError, "num_drafts must be from 0 to K = 2; got 3"),
        ({"threshold": 1.5}, ValueError, "threshold must be from 0 to 1; got 1.5"),
        ({"draft_params": 0.5}, TypeError, "draft_params must be a SamplingParams"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        js.accept_drafts(
            KEY, **{"target_logits": np.zeros((1, 3, 5)), "draft_tokens": [[1, 2]]} | change
        )
