import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js


def tree_of(parents, tokens=None, num_nodes=None):
    tokens = range(len(parents)) if tokens is None else tokens
    count = len(parents) if num_nodes is None else num_nodes
    return js.DraftTree(jnp.array([list(tokens)]), jnp.array([parents]), jnp.array([count]), 3)


def test_packed_masks_put_column_j_in_bit_j_of_its_word():
    mask = np.zeros((2, 40), bool)
    mask[0, [0, 2, 33]] = mask[1, 31] = True
    words = js.pack_mask(mask)
    assert (words.dtype, words.tolist()) == (jnp.int32, [[5, 2], [-(2**31), 0]])
    np.testing.assert_array_equal(js.unpack_mask(words, 40), mask)


def test_positions_are_read_depth_first():
    positions = jnp.array([[5, 6, 6, 7, 5]])
    assert js.parents_from_positions(positions).tolist() == [[-1, 0, 0, 2, -1]]
    rows = jax.jit(js.mask_from_positions)(positions)[0]
    assert [np.flatnonzero(row).tolist() for row in rows] == [[0], [0, 1], [0, 2], [0, 2, 3], [4]]


def test_masks_from_positions_agree_with_the_trees():
    rng, depths = np.random.default_rng(0), np.zeros((50, 12), np.int32)
    for node in range(1, 12):
        depths[:, node] = rng.integers(1, depths[:, node - 1] + 2)
    tree = js.DraftTree(
        jnp.asarray(depths), js.parents_from_positions(depths), jnp.full(50, 12), 11
    )
    found, mask = jax.jit(lambda tree: (tree.depths, tree.mask))(tree)
    np.testing.assert_array_equal(found, depths)
    np.testing.assert_array_equal(js.mask_from_positions(depths + 9), mask)


def test_leaf_paths_run_left_to_right():
    paths = js.leaf_paths(tree_of([-1, 0, 0, 1, 1, 2]))[0, :, :3]
    assert paths.tolist() == [[0, 1, 3], [0, 1, 4], [0, 2, 5]] + [[-1] * 3] * 3
    paths = js.leaf_paths(tree_of([-1, 0, 0, 1, 1, 2], num_nodes=4))[0, :3, :3]
    assert paths.tolist() == [[0, 1, 3], [0, 2, -1], [-1] * 3]


def test_compaction_moves_the_accepted_nodes_together():
    entries = jnp.broadcast_to(jnp.arange(8), (3, 2, 8))
    path = [[0, 2, 4], [0, 3, -1], [-1, -1, -1]]
    cache = js.compact_cache({"keys": entries}, [3, 0, 1], path, axis=2)
    assert cache["keys"][:, 1].tolist() == [
        [0, 1, 2, 3, 5, 7, 6, 7],
        [0, 3, 2, 3, 4, 5, 6, 7],
        [0, 1, 2, 3, 4, 5, 6, 7],
    ]


def test_picture_marks_the_accepted_path():
    tree = tree_of([-1, 0, 0, 1, 1, 2], b"rabcdc")
    tokens, path = jnp.array([[*b"bcz", -1]]), jnp.array([[0, 2, 5, -1]])
    verdict = js.Verdict(tokens, jnp.array([2]), jnp.array([True]), path)
    assert js.format_tree(tree, verdict, decode=js.ByteTokenizer().decode).splitlines() == [
        "'r' *",
        "├─ 'a'",
        "│  ├─ 'c'",
        "│  └─ 'd'",
        "└─ 'b' *",
        "   └─ 'c' * -> 'z'",
    ]
    assert js.format_tree(tree_of([-1, 0, 0], num_nodes=2)) == "0\n└─ 1"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.pack_mask([1, 0]), "mask must hold booleans"),
        (lambda: js.unpack_mask([1], 33), "size must be from 0 to 32; got 33"),
        (lambda: js.parents_from_positions([[5, 7]]), "in positions must be 1; got 2"),
        (lambda: js.parents_from_positions([5, 6]), r"positions must have shape \[B, N\]"),
        (lambda: js.leaf_paths([0]), "tree must be a DraftTree; got list"),
        (lambda: js.compact_cache(jnp.zeros((1, 4)), 2, [[0, 2]]), "cache's size, 4; got 4"),
        (lambda: js.format_tree(tree_of([-1]), row=1), "row must be from 0 to 0; got 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
