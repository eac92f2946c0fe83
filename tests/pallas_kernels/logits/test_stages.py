"""Reading chains in stages changes no verdict."""

from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.ops import ChainDrafts, LogitRows, Seeds
from pallas_kernels.support import H100, assuming, interpreting, obstacle
from tests import oracle, rows
from tests.gpus import kernels_in

pytestmark = pytest.mark.kernels

LENGTH = 4


def requests(size, dtype, stride, repeats):
    """Every kind of row and filter, with drafts from near the target; and a few broken ones."""
    rng = np.random.default_rng(0)
    logits, params, settings = rows.cases(size, np.float32, stride)
    noise = rng.normal(size=logits.shape) * rng.choice([0, 0.1, 1], (len(logits), 1))
    logits, drafts = logits.astype(dtype), (logits + noise).astype(dtype)
    shape = repeats, LENGTH
    tokens = [
        rng.choice(size, shape, p=oracle.probs(row, *setting))
        for row, setting in zip(drafts, settings, strict=True)
    ]
    tokens = np.concatenate(tokens)
    tokens = np.where(rng.random(tokens.shape) < 0.03, rng.integers(-1, size, tokens.shape), tokens)
    tokens[-1, 1] = size

    def chains(rows, nodes):
        poison = np.where(rng.random((len(tokens), nodes, 1)) < 0.02, np.nan, 0).astype(dtype)
        return jnp.repeat(rows, repeats, axis=0)[:, None] + poison

    params = jax.tree.map(lambda field: jnp.repeat(field, repeats), params)
    target = LogitRows(chains(logits, LENGTH + 1), params, size, "pallas")
    count = rng.choice([*range(-1, LENGTH + 2), *[LENGTH] * 12], len(tokens))
    chain = ChainDrafts(jnp.int32(tokens), jnp.int32(count))
    return target, LogitRows(chains(drafts, LENGTH), params, size, "pallas"), chain


@pytest.mark.parametrize(
    ("rule", "case"),
    [
        ("token", (130, jnp.float32, 25, 1)),
        pytest.param("token", (20_001, jnp.float32, 1, 10), marks=pytest.mark.gpu),
        pytest.param("token", (131_072, jnp.bfloat16, 7, 1), marks=pytest.mark.gpu),
        pytest.param("block", (20_001, jnp.bfloat16, 1, 10), marks=pytest.mark.gpu),
        pytest.param("threshold", (4500, jnp.float16, 1, 40), marks=pytest.mark.gpu),
    ],
)
def test_verdicts_are_those_of_reading_everything(rule, case):
    from jaxspec.ops.logits import pallas

    target, draft, chain = requests(*case)
    if rule == "threshold":
        bars = np.random.default_rng(1).choice([0, 0.3, 0.95, 1, 1.5], len(chain.count))
        chain = ChainDrafts(chain.tokens, chain.count, jnp.float32(bars))
    seeds = Seeds(jnp.array([1, 2], jnp.uint32), jnp.int32(0), by_index=True)

    def verdict(staged):
        def verify(*operands):
            return pallas.verify_chain(*operands, as_block=rule == "block", details=False)[0]

        with mock.patch("pallas_kernels.logits.stages.is_worthwhile", return_value=staged):
            return jax.jit(verify)(target, draft, chain, seeds)

    with interpreting(obstacle(1) is not None):
        whole = verdict(staged=False)
        chex.assert_trees_all_equal(verdict(staged=True), whole)
    assert {0, LENGTH} < set(whole.num_accepted.tolist())
    assert not whole.ok.all()


@pytest.mark.parametrize(("batch", "staged"), [(4, False), (64, True)])
def test_only_large_batches_are_read_in_stages(batch, staged):
    target, draft = (jax.ShapeDtypeStruct((batch, n, 151_936), "float32") for n in (3, 2))
    tokens = jax.ShapeDtypeStruct((batch, 2), "int32")
    with assuming(H100):
        found = kernels_in(js.accept_drafts, jax.random.key(0), target, tokens, draft)
    assert ("screen" in found) == staged
