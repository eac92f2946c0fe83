"""A row's recurrent states, apart from its batch."""

import chex
import jax
import numpy as np

from jaxspec.scheduling.state_rows import join_states, take_states


def test_layers_of_one_shape_share_an_array_and_come_back_in_order():
    rng = np.random.default_rng(0)
    states = tuple({"matrix": rng.random((3, size), np.float32)} for size in (2, 5, 2, 2, 5))
    rows = [take_states(states, row) for row in (2, 0)]
    assert [leaf.shape for leaf in jax.tree.leaves(rows[0])] == [(3, 2), (2, 5)]
    chex.assert_trees_all_equal(join_states(rows), jax.tree.map(lambda x: x[[2, 0]], states))
