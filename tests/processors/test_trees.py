"""A processor's hooks for whole trees give what its own methods would, a position at a time."""

from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.processor import ProcessorChain

PROMPTS, OUTPUT = [[1, 2, 2], [0]], np.int32([[3, 2, -1], [5, 5, 0]])
TOKENS, PARENTS = np.int32([[2, 2, 7, 2, 0], [0, 9, 5, 9, 9]]), [-1, 0, 0, 1, 3]
LINEAGES = [[], [1], [2], [1, 3], [1, 3, 4]]


@jax.jit
def at_every_node(processors, logits):
    chain, sequences = ProcessorChain(tuple(processors)), js.Sequences.start(PROMPTS, 16)
    state = chain.init(sequences, js.Stop(0).broadcast(2), logits.shape[-1])
    tree = js.DraftTree(jnp.array(TOKENS), jnp.array([PARENTS] * 2), jnp.array([5, 5]), 3)
    state = chain.advance_through(state, jnp.array(OUTPUT))
    return chain.apply_to_tree(state, tree, logits, js.SamplingParams())


@pytest.mark.parametrize("size", [10, 300], ids=["whole rows", "single logits"])
def test_penalties(size):
    logits = np.random.default_rng(0).normal(size=(2, 5, size)).astype(np.float32)
    got, _ = at_every_node([js.Penalties(1.5, 0.25, 0.125, include_prompt=[False, True])], logits)
    for (row, node), _ in np.ndenumerate(TOKENS):
        output = [*OUTPUT[row][OUTPUT[row] >= 0], *TOKENS[row, LINEAGES[node]]]
        counts = np.bincount(output + PROMPTS[row] * row, minlength=size)
        own, seen = logits[row, node], np.isin(range(size), output + PROMPTS[row])
        wanted = np.where(seen, np.where(own < 0, own * 1.5, own / 1.5), own)
        np.testing.assert_allclose(got[row, node], wanted - 0.25 * (counts > 0) - counts / 8, 1e-5)


def test_a_subclass_is_not_passed_over_by_an_inherited_hook():
    @jax.tree_util.register_dataclass
    @dataclass(frozen=True)
    class Halved(js.Penalties):
        def apply(self, state, logits, params):
            return super().apply(state, logits, params)[0] / 2, params

    logits = np.ones((2, 5, 10), np.float32)
    wanted = at_every_node([js.Penalties(frequency=1.0)], logits)[0] / 2
    chex.assert_trees_all_close(at_every_node([Halved(frequency=1.0)], logits)[0], wanted)


def test_a_chain_may_stand_in_a_chain():
    logits, penalties = np.ones((2, 5, 10), np.float32), js.Penalties(frequency=1.0)
    nested = at_every_node([ProcessorChain((penalties,))], logits)
    chex.assert_trees_all_close(nested, at_every_node([penalties], logits))


def test_a_later_processor_cannot_clear_a_flag():
    @jax.tree_util.register_dataclass
    @dataclass(frozen=True)
    class Overwrite:
        def init(self, *_):
            return ()

        advance = init

        def apply(self, state, logits, params):
            return jnp.zeros_like(logits), js.SamplingParams()

    @jax.jit
    def ok(repetition):
        edited = at_every_node([js.Penalties(repetition), Overwrite()], jnp.zeros((2, 5, 10)))
        return js.sample(jax.random.key(0), *edited).ok

    assert ok(np.float32([-1, 1])).tolist() == [[False] * 5, [True] * 5]
