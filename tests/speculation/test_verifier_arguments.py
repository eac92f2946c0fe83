"""Each verifier heeds all that it is given: whose parameters, which position, which rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests.stats import assert_distribution

ROWS, KEY = 4000, jax.random.key(0)
P, Q = np.array([0.1, 0.5, 0.4]), np.array([0.6, 0.3, 0.1])
EXACT = {
    "rejection": (js.verify_rejection, True),
    "block": (js.verify_block, True),
    "siblings": (js.verify_rejection, False),
}
every_exact_rule = pytest.mark.parametrize("rule", EXACT)


def verify(rule, temperatures=(1, 1), draft_temperature=None, num_nodes=2, position=0):
    """One draft a row, sampled from `Q` at its own temperature, or else at the root's."""
    verifier, is_chain = EXACT[rule]
    q = tempered(Q, draft_temperature or temperatures[0])
    tree = js.DraftTree(
        tokens=jnp.asarray(np.random.default_rng(0).choice(3, (ROWS, 2), p=q)),
        parents=jnp.asarray(np.tile([-1, 0], (ROWS, 1))),
        num_nodes=jnp.asarray(np.resize(num_nodes, ROWS)),
        max_depth=1,
        logits=jnp.asarray(np.log(np.tile(Q, (ROWS, 1, 1)))),
        params=draft_temperature and js.SamplingParams(draft_temperature),
        is_chain=is_chain,
    )
    params = js.SamplingParams(np.tile(temperatures, (ROWS, 1)))
    logits = np.log(np.tile(P, (ROWS, 2, 1)), dtype=np.float32)
    return jax.device_get(verifier(KEY, tree, logits, params, position=position))


def tempered(probs, temperature):
    return probs ** (1 / temperature) / np.sum(probs ** (1 / temperature))


@every_exact_rule
def test_drafts_are_judged_by_the_parameters_that_they_were_drawn_with(rule):
    assert_distribution(verify(rule, draft_temperature=4.0).tokens[:, 0], P)


@every_exact_rule
def test_drafts_without_parameters_were_drawn_with_their_parents(rule):
    assert_distribution(verify(rule, temperatures=(4, 0.5)).tokens[:, 0], tempered(P, 4))


@every_exact_rule
def test_rounds_at_two_positions_accept_independently(rule):
    first, second = (verify(rule, position=position).num_accepted for position in (0, 1))
    passes = np.minimum(P / Q, 1)
    outcomes = np.stack([1 - passes, passes])
    assert_distribution(2 * first + second, np.einsum("ax,bx,x->ab", outcomes, outcomes, Q))


@every_exact_rule
def test_a_row_without_nodes_emits_nothing(rule):
    verdict = verify(rule, num_nodes=[0, 1])
    assert (verdict.tokens >= 0).sum(axis=1).tolist() == [0, 1] * (ROWS // 2)
    assert verdict.ok.all()


def chain_of_zeros(rows):
    return js.DraftTree.chain(jnp.zeros(rows, int), jnp.zeros((rows, 1), int))


def test_typical_acceptance_ends_with_the_plain_draw_of_the_node_that_it_reached():
    logits, temperatures = np.log(np.tile(Q, (64, 2, 1)), dtype=np.float32), [[0.2, 3.0]] * 64
    params = js.SamplingParams(temperatures)
    verdict = js.verify_typical(KEY, chain_of_zeros(64), logits, params, position=5)
    plain = js.sample(KEY, logits[:, 1], js.SamplingParams(3.0), position=6)
    assert verdict.tokens.tolist() == [[0, token] for token in plain.tokens.tolist()]


def test_a_traced_limit_of_typical_acceptance_that_is_invalid_flags_its_row():
    limits = {"epsilon": np.array([0.1, -0.1, 1.1, 0.1]), "alpha": np.array([0.3, 0.3, 0.3, -1])}
    verdict = jax.jit(js.verify_typical)(KEY, chain_of_zeros(4), jnp.zeros((4, 2, 3)), **limits)
    assert verdict.ok.tolist() == [True, False, False, False]


def test_no_draft_matches_the_draw_from_invalid_logits():
    tokens, parents = jnp.array([[0, 0, 1, 2]]), jnp.array([[-1, 0, 0, 0]])
    logits = jnp.zeros((1, 4, 3)).at[0, 0].set(jnp.nan)
    verdict = js.verify_match(KEY, js.DraftTree(tokens, parents, jnp.array([4]), 1), logits)
    assert (verdict.num_accepted.tolist(), verdict.ok.tolist()) == ([0], [False])
