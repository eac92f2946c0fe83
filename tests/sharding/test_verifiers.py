"""Verification on a mesh."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests import oracle
from tests.sharding.layouts import AUTO, EXPLICIT, MANUAL, traffic
from tests.stats import assert_distribution

pytestmark = pytest.mark.sharding

KEY = jax.random.key(2)
BATCH = 64


def inputs(width=2400):
    """Few distinct logits, so that cutoffs fall among ties; and a fault in each of four rows."""
    rng = np.random.default_rng(0)
    target = rng.integers(-4, 4, (BATCH, 4, width)).astype(np.float32)
    likely = rng.integers(width - 10, size=(BATCH, 4, 3))
    np.put_along_axis(target, likely, 9, axis=-1)
    draft = target[:, :3] + rng.integers(2, size=(BATCH, 3, width)).astype(np.float32)
    tokens = np.column_stack([likely[:, 3, 0], likely[:, :3, 0]]).astype(np.int32)
    target[0, 0, width // 2], target[1, 0], draft[2, 0, 0] = np.nan, -np.inf, np.nan
    tokens[3, 1] = width
    params = js.SamplingParams(np.resize([1.0, 0.7, 0.0], BATCH), top_p=np.resize([0.9, 1], BATCH))
    by_id, count = np.arange(BATCH) % 5 == 4, 3 - np.arange(BATCH, dtype=np.int32) // 4 % 4
    target, draft = target.astype(jnp.bfloat16), draft.astype(jnp.bfloat16)
    return js.request_keys(KEY, BATCH), target, draft, tokens, params, by_id, count


def chains(keys, target, draft, tokens, params, by_id, count, vocab_axis=None):
    verdict = js.accept_drafts(
        *(keys, target, tokens[:, 1:], draft, params, count),
        by_id=by_id,
        logprobs=True,
        vocab_size=target.shape[-1] * (4 if vocab_axis else 1) - 6,
        vocab_axis=vocab_axis,
    )
    sequences = js.Sequences.start(tokens[:, :2], 3, logprobs=True)
    return (verdict, js.forward_tokens(sequences, verdict, js.Stop(words=[[5, 7]]))), ()


def trees(keys, target, draft, tokens, params, by_id, count, vocab_axis=None):
    chain = js.DraftTree.chain(tokens[:, 0], tokens[:, 1:], count, logits=draft)
    tree = forked(tokens, count, draft)
    pairs = [(js.verify_match, tree), (js.verify_typical, tree), (js.verify_block, chain)]
    return [verify(keys, t, target, params, vocab_axis=vocab_axis) for verify, t in pairs], ()


def siblings(keys, target, draft, tokens, params, by_id, count, vocab_axis=None):
    tree = forked(tokens, count, draft)
    return [js.verify_rejection(keys, tree, target, params, vocab_axis=vocab_axis)], ()


def forked(tokens, count, draft):
    return js.DraftTree(tokens, np.int32([-1, 0, 1, 0]) + 0 * tokens, count + 1, 2, draft)


@functools.cache
def on_one_device(function):
    return jax.device_get(jax.jit(function)(*inputs())[0])


@functools.cache
def compiled(layout, function):
    return layout.compile(function, *inputs())


# Explicit axes become automatic at once, so they stand for both.
every_case = pytest.mark.parametrize(
    ("layout", "function"),
    [(layout, function) for layout in (EXPLICIT, MANUAL) for function in (chains, trees, siblings)],
    ids=lambda value: getattr(value, "__name__", str(value)),
)


@every_case
def test_verdicts_are_those_of_one_device(layout, function):
    results, _ = jax.device_get(compiled(layout, function)(*layout.place(inputs())))
    wanted = on_one_device(function)
    assert len(set(wanted[0].num_accepted.tolist())) >= 3
    assert not wanted[0].ok[[0, 1, 3]].any()
    for got, expected in zip(*map(jax.tree.leaves, (results, wanted)), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@every_case
def test_no_exchange_exceeds_a_chunk_at_each_node(layout, function):
    """A shard of even one node's logits would: that is 600 a row, against 4 * 128."""
    assert traffic(compiled(layout, function))[-1] <= BATCH // layout.data * 4 * 128


def test_rejection_sampling_from_a_wider_draft_gives_the_oracles_distribution():
    rng, count, draft_width = np.random.default_rng(0), 4096, 200
    target, draft = (rng.integers(3, size=n).astype(np.float32) for n in (160, draft_width))
    drafts = rng.choice(draft_width, (count, 1), p=oracle.probs(draft, top_p=0.8))

    def accept(*arguments, vocab_axis=None):
        return js.accept_drafts(*arguments, js.SamplingParams(top_p=0.8), vocab_axis=vocab_axis), ()

    arguments = np.tile(target, (count, 2, 1)), drafts, np.tile(draft, (count, 1, 1))
    verdict, _ = jax.device_get(AUTO.run(accept, KEY, *arguments))
    assert 0.2 < verdict.num_accepted.mean() < 0.8
    assert_distribution(verdict.tokens[:, 0], oracle.probs(target, top_p=0.8))


def test_a_threshold_without_draft_logits():
    def accept(keys, target, tokens, vocab_axis=None):
        return js.accept_drafts(keys, target, tokens, threshold=0.1, vocab_axis=vocab_axis), ()

    keys, target, _, tokens, *_ = inputs(600)
    arguments = keys, target, tokens[:, 1:]
    chex.assert_trees_all_equal(MANUAL.run(accept, *arguments), jax.jit(accept)(*arguments))
