import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.drafters.shared.medusa_tree import TreeLayout, as_rank_tuples
from jaxspec.models.drafting.target_profile import TargetProfile
from tests.tables import random_model, table_model

pytestmark = pytest.mark.quick

CHOICES = [(0,), (1,), (0, 0), (0, 1), (1, 0)]
ROOT, A, B, C, D, Z = range(6)
# The target writes b, c, z after the root.
TARGET = table_model(9.0 * np.eye(6)[[B, A, C, Z, D, ROOT]])
PROFILE = TargetProfile.of(TARGET)


def constant_heads(logits):
    """Heads whose logits are `logits[h]` whatever they read, as a table model's head is no map."""
    heads = jax.eval_shape(lambda: js.MedusaHeads(PROFILE, len(logits), rngs=nnx.Rngs(0)))
    heads = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), heads)
    for head, row in zip(heads.heads, logits, strict=True):
        head.down.bias = nnx.Param(jnp.asarray(row, jnp.float32))
    return heads


def test_nodes_are_numbered_by_depth_and_then_by_ranks():
    tree = as_rank_tuples([[1, 0], [0, 1], [1], [0, 0], [0]])
    assert list(tree) == CHOICES
    layout = TreeLayout.of(tree)
    assert (2 * layout.heads + layout.ranks).tolist() == [0, 1, 2, 3, 2]


def test_a_worked_example_and_a_node_count_for_each_request():
    heads = constant_heads([[0, 2, 1, 0, 0, 0], [0, 0, 0, 2, 1, 0]])
    drafter = js.MedusaDrafter(heads, CHOICES, active_nodes=[6, 5, 1])
    greedy = js.SamplingParams(0)
    state = js.init(
        jax.random.key(0), TARGET, [[ROOT]] * 3, greedy, max_new_tokens=8, drafter=drafter
    )
    state, tree, verdict = js.step(state, TARGET, drafter=drafter)
    tree, verdict = jax.device_get((tree, verdict))
    assert tree.tokens[0].tolist() == [ROOT, A, B, C, D, C]
    assert tree.parents[0].tolist() == [-1, 0, 0, 1, 1, 2]
    assert (verdict.path[0, 1:] - 1).tolist() == [1, 4]
    assert state.output.to_lists() == [[B, C, Z], [B, C], [B]]
    # The next round's heads read the last matched node.
    np.testing.assert_array_equal(
        state.drafter_state.hidden, np.asarray(TARGET.table)[0, [C, B, ROOT]]
    )


@pytest.mark.parametrize("num_nodes", [2, 4, 6, 13])
def test_the_best_tree_beats_every_other(num_nodes):
    accuracy = np.array([[0.5, 0.1, 0.3], [0.7, 0.2, 0.05]])
    nodes = [path for depth in (1, 2) for path in itertools.product(range(3), repeat=depth)]

    def expected_drafts(tree):
        return sum(accuracy[range(len(path)), path].prod() for path in tree)

    trees = [
        tree
        for tree in itertools.combinations(nodes, num_nodes - 1)
        if all(path[:1] in tree for path in tree)
    ]
    best = js.best_medusa_tree(accuracy, num_nodes)
    assert tuple(best) in trees
    assert expected_drafts(best) == pytest.approx(max(map(expected_drafts, trees)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([(0,), (1, 0)],), ValueError, r"got \(1, 0\) without \(1,\)"),
        (([(0,), (0,)],), ValueError, "each draft once"),
        (([()],), ValueError, "not the root"),
        (([],), ValueError, "rank tuples in tree must be from 1"),
        (([0, 1],), TypeError, "tree must be a node count or rank tuples"),
        (([(-1,)],), ValueError, "each rank in tree"),
        (([(6,)],), ValueError, "each rank in tree must be from 0 to 5; got 6"),
        (([(0,), (0, 0), (0, 0, 0)],), ValueError, "no deeper than the 2 heads"),
        ((8,), ValueError, "no measured accuracy"),
        ((CHOICES, [2, 7]), ValueError, "active_nodes must be from 1 to 6; got 7"),
    ],
)
def test_bad_trees(arguments, error, message):
    with pytest.raises(error, match=message):
        js.MedusaDrafter(constant_heads(np.zeros((2, 6))), *arguments)


def test_bad_heads_and_accuracies():
    with pytest.raises(TypeError, match="heads must be MedusaHeads; got TableModel"):
        js.MedusaDrafter(TARGET)
    drafter = js.MedusaDrafter(constant_heads(np.zeros((2, 6))), CHOICES)
    with pytest.raises(ValueError, match="whose vocab_size is 5; got weights for another model"):
        js.generate(jax.random.key(0), random_model(0), [[0]], max_new_tokens=2, drafter=drafter)
    with pytest.raises(ValueError, match="accuracy must be from 0 to 1"):
        js.best_medusa_tree([[60, 20]], 2)
    with pytest.raises(ValueError, match="num_nodes must be from 2 to 3; got 4"):
        js.best_medusa_tree([[0.6, 0.2]], 4)


def test_a_larger_tree_after_replace_is_used_whole():
    small = js.MedusaDrafter(constant_heads(np.zeros((2, 6))), CHOICES[:2])
    state = dataclasses.replace(small, tree=CHOICES).init(TARGET, js.Sequences.start([[ROOT]], 1))
    assert state.active_nodes.tolist() == [6]
