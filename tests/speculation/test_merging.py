import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js


def ids(text):
    return list(text.encode())


def spell(tree, row=0):
    return bytes(tree.tokens[row, : tree.num_nodes[row]].tolist()).decode()


def test_paths_are_numbered_path_by_path():
    tree, indices = js.merge_paths([[ids("rab"), ids("rac"), ids("rdb")]])
    assert spell(tree) == "rabcdb"
    assert indices.tolist() == [[[0, 1, 2], [0, 1, 3], [0, 4, 5]]]
    assert tree.depths[0, :6].tolist() == [0, 1, 2, 2, 1, 2]
    assert (tree.tokens[0, 6], tree.parents[0, 6]) == (0, -1)


def test_paths_may_be_ragged():
    tree, indices = js.merge_paths([[ids("rab"), ids("rac"), ids("rdb")]], [[2, 0, 3]])
    assert spell(tree) == "radb"
    assert indices.tolist() == [[[0, 1, -1], [-1, -1, -1], [0, 2, 3]]]


def test_depth_first_order():
    parents = jnp.array([[-1, 0, 0, 2, 0, 4, 0, 6]])
    draft = js.DraftTree(jnp.array([ids("rbcdmebf")]), parents, jnp.array([8]), 2)
    tree, indices = js.merge_prefixes(draft, depth_first=True)
    assert spell(tree) == "rbfcdme"
    assert (indices[0, 1:] - 1).tolist() == [0, 2, 3, 4, 5, 0, 1]
    assert tree.parents[0, :7].tolist() == [-1, 0, 1, 0, 3, 0, 5]


def lineage(parents, node):
    return [*lineage(parents, parents[node]), node] if node >= 0 else []


def test_random_trees_keep_each_spelling_once():
    rng, rows, size = np.random.default_rng(0), 200, 10
    tokens, keep = rng.integers(0, 2, (rows, size)), rng.random((rows, size)) < 0.9
    parents = np.floor(rng.random((rows, size)) * np.arange(size)).astype(int)
    parents[:, 0], counts = -1, rng.integers(0, size + 1, rows)
    draft = js.DraftTree(*map(jnp.asarray, (tokens, parents, counts)), size - 1)
    tree, indices = js.merge_prefixes(draft, keep=keep)
    new_tokens, new_parents = np.asarray(tree.tokens), np.asarray(tree.parents)
    for row, count in enumerate(tree.num_nodes.tolist()):
        numbers, expected = {}, [-1] * size
        for node in range(counts[row]):
            path = lineage(parents[row], node)
            if keep[row, path].all():
                expected[node] = numbers.setdefault(tuple(tokens[row, path]), len(numbers))
        assert np.asarray(indices)[row].tolist() == expected
        merged = [tuple(new_tokens[row, lineage(new_parents[row], n)]) for n in range(count)]
        assert merged == list(numbers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2]],), r"paths must have shape \[B, K, M\]"),
        (([[[1, 2], [3, 2]]],), "paths must be led by one root"),
        (([[[1, 2]]], 3), "lengths must be from 0 to M = 2; got 3"),
    ],
)
def test_bad_paths(arguments, message):
    with pytest.raises(ValueError, match=message):
        js.merge_paths(*arguments)
