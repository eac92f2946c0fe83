"""The tree verifiers on their own. Whole generations are in the drafters' conformance suite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests.stats import assert_distribution

pytestmark = pytest.mark.quick

ROWS = 100_000
KEY = jax.random.key(0)
P, Q = np.array([0.1, 0.5, 0.4]), np.array([0.6, 0.35, 0.05])


def rows_of(values, *shape):
    return jax.device_put(np.tile(values, (*shape, 1)))


def logits_of(probs, *shape):
    with np.errstate(divide="ignore"):
        return rows_of(np.log(probs), *shape)


def tree_of(tokens, parents, logits=None):
    tokens = jnp.asarray(tokens)
    count = jax.device_put(np.full(len(tokens), len(parents)))
    return js.DraftTree(tokens, rows_of(parents, len(tokens)), count, 2, logits)


def completed(verdict, p, length):
    """Each row's first `length` tokens as one number, with draws from `p` where it has none."""
    tokens = np.asarray(verdict.tokens)[:, :length]
    rest = np.random.default_rng(1).choice(len(p), tokens.shape, p=p)
    return np.where(tokens < 0, rest, tokens) @ len(p) ** np.arange(length)[::-1]


def test_match_follows_the_samples():
    a, b, c, d, z = range(5)
    samples = np.array([[b, d, c, a, a, z]])
    tree = tree_of([[0, a, b, c, d, c]], [-1, 0, 0, 1, 1, 2])
    verdict = js.verify_match(KEY, tree, 99.0 * np.eye(5)[samples])
    assert verdict.tokens.tolist() == [[b, c, z]]
    assert (verdict.path[:, 1:] - 1).tolist() == [[1, 4]]


def test_a_searched_draft_is_accepted_only_as_often_as_the_target_draws_it():
    # With p = q = (0.6, 0.4) a search always drafts 0, which a test of p / q would always accept.
    @jax.jit
    def verify(paths, logits):
        return js.verify_match(KEY, js.ExplicitDrafts.from_paths(paths, 0).tree, logits)

    verdict = verify(np.zeros((4000, 1, 2), int), np.log(np.tile([0.6, 0.4], (4000, 2, 1))))
    assert_distribution(np.asarray(verdict.tokens)[:, 0], [0.6, 0.4])
    assert_distribution(verdict.num_accepted, [0.4, 0.6])


def sampled_tree(q, replace=False):
    """Two children of the root and of its first child, drawn from `q`."""
    with np.errstate(divide="ignore"):
        scores = np.log(q) + np.random.default_rng(0).gumbel(size=(ROWS, 2, len(q)))
    drafts = np.argsort(-scores, axis=-1)[..., :2].reshape(ROWS, 4)
    if replace:
        drafts = np.random.default_rng(0).choice(len(q), drafts.shape, p=q)
    return tree_of(np.pad(drafts, ((0, 0), (1, 0))), [-1, 0, 0, 1, 1], logits_of(q, ROWS, 2))


@pytest.mark.parametrize(
    ("q", "replace"),
    [(Q, False), (P, False), (np.array([1.0, 0, 0]), False), (Q, True)],
    ids=["opposed", "equal", "used up", "repeats"],
)
def test_rejection_over_siblings_is_exact(q, replace, compiled_backend):
    tree, logits = sampled_tree(q, replace), logits_of(P, ROWS, 5)
    verdict = js.verify_rejection(KEY, tree, logits, backend=compiled_backend)
    assert verdict.ok.all()
    assert_distribution(completed(verdict, P, 3), np.einsum("i,j,k", P, P, P))


def test_a_second_sibling_gets_what_the_first_left_over(compiled_backend):
    tree, logits = sampled_tree(Q), logits_of(P, ROWS, 5)
    verdict = js.verify_rejection(KEY, tree, logits, backend=compiled_backend)
    # Only token 0 is ever rejected. That leaves p = [0, .3, .7] and q = [0, .875, .125].
    first, second = 0.5, 0.5 * (0.3 + 0.125)
    assert_distribution(np.maximum(verdict.path[:, 1], 0), [1 - first - second, first, second])


def sampled_chain(q, num_drafts=None):
    drafts = jnp.asarray(np.random.default_rng(0).choice(len(q), (ROWS, 2), p=q))
    return js.DraftTree.chain(drafts[:, 0], drafts, num_drafts, logits=logits_of(q, ROWS, 2))


@pytest.mark.parametrize("q", [Q, P, np.array([1.0, 0, 0])], ids=["opposed", "equal", "certain"])
def test_block_verification_is_exact(q, compiled_backend):
    chain = sampled_chain(q, np.resize([2, 2, 2, 1, 0], ROWS))
    verdict = js.verify_block(KEY, chain, logits_of(P, ROWS, 3), backend=compiled_backend)
    assert verdict.ok.all()
    assert (verdict.num_accepted < chain.num_nodes).all()
    assert_distribution(completed(verdict, P, 3), np.einsum("i,j,k", P, P, P))


def test_block_verification_accepts_more_than_token_by_token(compiled_backend):
    p, q = np.array([1, 2, 0]) / 3, np.array([2, 1, 0]) / 3
    call = (KEY, sampled_chain(q), logits_of(p, ROWS, 3))
    assert js.verify_block(*call, backend=compiled_backend).num_accepted.mean() == pytest.approx(
        11 / 9, abs=0.012
    )
    assert js.verify_rejection(
        *call, backend=compiled_backend
    ).num_accepted.mean() == pytest.approx(10 / 9, abs=0.012)


@pytest.mark.parametrize("verifier", [js.verify_block, js.verify_rejection, js.verify_typical])
def test_only_nodes_that_are_reached_flag_a_row(verifier, backend):
    # The target is sure of token 1.
    drafts, nan_at, sizes, num_accepted, ok = zip(
        ([1, 1], None, 3, 2, True),
        ([0, 1], 1, 3, 0, True),
        ([1, 1], 1, 3, 1, False),
        ([0, 7], None, 3, 0, True),
        ([1, 7], None, 3, 1, False),
        ([1, 7], 2, 2, 1, True),
        ([1, 1], 0, 0, 0, True),
        strict=True,
    )
    logits = np.array(logits_of([0, 1, 0], len(drafts), 3))
    for row, node in enumerate(nan_at):
        logits[row, [] if node is None else node] = np.nan
    tokens, parents = np.pad(drafts, ((0, 0), (1, 0))), rows_of([-1, 0, 1], len(drafts))
    tree = js.DraftTree(
        jnp.asarray(tokens),
        parents,
        jnp.array(sizes),
        2,
        jnp.zeros((len(drafts), 2, 3)),
        is_chain=verifier is js.verify_block,
    )
    verdict = verifier(KEY, tree, logits, backend=backend)
    assert verdict.num_accepted.tolist() == list(num_accepted)
    assert verdict.ok.tolist() == list(ok)
    assert verdict.num_emitted.tolist() == [3, 1, 2, 1, 2, 2, 0]
    assert verdict.tokens.max() < 3


def test_typical_acceptance_takes_the_longest_then_the_likeliest_plausible_path():
    # exp(-H) = 0.389, so the four bars are 0.09, 0.117, 0.45 and 0.078.
    tree = tree_of([[0, 2, 1, 0, 0]] * 4, [-1, 0, 0, 1, 2])
    limits = {"epsilon": [0.09, 1, 0.45, 1], "alpha": [0.3, 0.3, 9, 0.2]}
    verdict = js.verify_typical(KEY, tree, logits_of(P, 4, 5), **limits)
    assert verdict.path.tolist() == [[0, 2, 4], [0, 2, -1], [0, 2, -1], [0, 2, 4]]


@pytest.mark.parametrize(
    ("verifier", "options", "message"),
    [
        (js.verify_match, {"position": -1}, "position must be at least 0; got -1"),
        (js.verify_block, {}, "'block' is exact only for a chain"),
        (js.verify_rejection, {}, "got a tree without logits"),
        (js.verify_typical, {"epsilon": 2}, "epsilon must be from 0 to 1; got 2"),
        (js.verify_typical, {"alpha": -1}, "alpha must be at least 0; got -1"),
    ],
)
def test_bad_input(verifier, options, message):
    with pytest.raises(ValueError, match=message):
        verifier(KEY, tree_of([[0, 1, 2]], [-1, 0, 0]), jnp.zeros((1, 3, 3)), **options)
