import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js

pytestmark = pytest.mark.quick


@jax.jit
def views(tree):
    return tree.depths, tree.mask, tree.lineages


def tree_of(parents, num_nodes, max_depth):
    parents = jnp.array([parents])
    return js.DraftTree(parents, parents, jnp.array([num_nodes]), max_depth)


def test_depths_masks_and_lineages():
    depths, mask, lineages = views(tree_of([-1, 0, 0, 1, 2, 4], 5, 2))
    assert depths.tolist() == [[0, 1, 1, 2, 2, 0]]
    expected = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4], [5]]
    assert [np.flatnonzero(row).tolist() for row in np.asarray(mask)[0]] == expected
    assert lineages.tolist() == [[nodes + [-1] * (3 - len(nodes)) for nodes in expected]]


def test_a_node_whose_parent_does_not_come_first_hangs_from_nothing():
    assert views(tree_of([-1, 1, 3, 0, -5, 99], 6, 2))[0].tolist() == [[0, 0, 0, 1, 0, 0]]


def test_a_chain_is_the_tree_with_one_path():
    chain = js.DraftTree.chain(jnp.array([7]), jnp.array([[1, 2]]))
    assert (chain.tokens.tolist(), chain.num_nodes.tolist()) == ([[7, 1, 2]], [3])
    jax.tree.map(np.testing.assert_array_equal, views(chain), views(tree_of([-1, 0, 1], 3, 2)))


def test_the_limits_on_size():
    with pytest.raises(ValueError, match="number of nodes must be from 1 to 4096; got 4097"):
        tree_of([0] * 4097, 1, 1)
    with pytest.raises(ValueError, match="max_depth must be from 0 to 256; got 257"):
        tree_of([-1], 1, 257)
