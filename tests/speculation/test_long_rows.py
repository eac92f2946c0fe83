"""Block and tree verification on rows of many chunks, with filters."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests import oracle, rows
from tests.stats import assert_distribution

KEY = jax.random.key(4)
PARENTS = np.int32([-1, 0, 0, 0, 1])
SETTING = (1.2, 0, 0.9, 0.0)


def pair(size):
    row = rows.kinds_of_row(size)["clustered"]
    return np.float32(row), np.float32(row + rows.kinds_of_row(size, seed=1)["flat"])


def verifier(kind, row, draft_row, backend):
    """Drafts from `draft_row` at every node, and verifies against `row`."""
    params = js.SamplingParams(*SETTING)
    scores = np.log(np.maximum(oracle.probs(draft_row, *SETTING), 1e-30)).astype(np.float32)

    @jax.jit
    def run(keys, position):
        def draft(key):
            noise = jax.random.gumbel(jax.random.fold_in(key, position), (2, len(scores)))
            return jax.lax.top_k(scores + noise, 3)[1]

        best, batch = jax.vmap(draft)(keys), len(keys)
        logits = jnp.broadcast_to(draft_row, (batch, 2, len(row)))
        if kind == "block":
            tree = js.DraftTree.chain(best[:, 0, 0], best[..., 0], logits=logits)
        else:
            tokens = jnp.column_stack([best[:, 0, 0], best[:, 0], best[:, 1, 0]])
            tree = js.DraftTree(
                tokens, jnp.tile(PARENTS, (batch, 1)), jnp.full(batch, 5), 2, logits
            )
        target = jnp.broadcast_to(row, (*tree.tokens.shape, len(row)))
        verify = js.verify_block if kind == "block" else js.verify_rejection
        return verify(keys, tree, target, params, position=position, backend=backend)

    return run


@pytest.mark.parametrize("kind", ["block", "tree"])
def test_the_first_token_follows_the_target(kind, compiled_backend):
    row, draft_row = pair(700)
    keys = js.request_keys(KEY, 100_000 if compiled_backend == "pallas" else 3_000)
    verdict = verifier(kind, row, draft_row, compiled_backend)(keys, 0)
    assert verdict.ok.all()
    assert set(verdict.num_accepted.tolist()) == {0, 1, 2}
    assert_distribution(verdict.tokens[:, 0], oracle.probs(row, *SETTING))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["block", "tree"])
def test_a_full_vocabulary_in_clusters_and_out(kind):
    row, draft_row = pair(50_257)
    run, keys = verifier(kind, row, draft_row, "pallas"), js.request_keys(KEY, 1024)
    verdicts = [run(keys, position) for position in range(100)]
    assert_distribution(np.array([v.tokens[:, 0] for v in verdicts]), oracle.probs(row, *SETTING))
    for position, verdict in enumerate(verdicts[:20]):
        chex.assert_trees_all_equal(run(keys[:5], position), jax.tree.map(lambda x: x[:5], verdict))


def test_a_second_sibling_after_a_nearly_certain_first(compiled_backend):
    """What the first leaves of `q` is far under float32's rounding of 1."""
    count, p, rest = 100_000, np.array([0.1, 0.5, 0.4]), np.array([0.8, 0.2])
    second = 1 + np.random.default_rng(0).choice(2, count, p=rest)
    tokens = np.column_stack([0 * second, 0 * second, second])
    draft = jnp.tile(np.log([1, *1e-9 * rest]), (count, 1, 1))
    tree = js.DraftTree(
        jnp.asarray(tokens), jnp.tile(PARENTS[:3], (count, 1)), jnp.full(count, 3), 1, draft
    )
    target = jnp.tile(np.log(p), (count, 3, 1))
    verdict = js.verify_rejection(KEY, tree, target, backend=compiled_backend)
    assert_distribution(verdict.tokens[:, 0], p)
    accepted = 0.9 * (5 / 9 + 0.2)
    assert_distribution(np.maximum(verdict.path[:, 1], 0), [0.9 - accepted, 0.1, accepted])
