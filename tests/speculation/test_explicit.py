import jax
import numpy as np
import pytest

import jaxspec as js

pytestmark = pytest.mark.quick

R, A, B, C, D = range(5)
PATHS = [[R, A, B], [R, A, C], [R, D, B]]


@jax.jit
def run(paths, positions, lengths, logits):
    drafts = js.ExplicitDrafts.from_paths(paths, positions, lengths)
    verdict = js.verify_match(jax.random.key(0), drafts.tree, logits, js.SamplingParams(0))
    return drafts.indices, drafts.block, drafts.packed(), verdict.tokens, drafts.best_path(verdict)


def test_a_worked_example_beside_shorter_and_inactive_rows():
    paths = np.array([PATHS, [[R, A, B]] * 3, PATHS, PATHS])
    wanted = np.zeros((4, 7), int)  # The target's choice at each node.
    wanted[0, [0, 1, 3]], wanted[1, :2], wanted[3, [0, 2]] = (A, C, D), (A, D), (D, B)
    lengths, logits = np.array([3, 3, 0, 2]), np.eye(5, dtype=np.float32)[wanted]
    results = run(paths, np.array([10, 3, 0, 7]), lengths, logits)
    indices, block, packed, emitted, best = jax.device_get(results)

    assert indices[0].tolist() == [[0, 1, 2], [0, 1, 3], [0, 4, 5]]
    assert block.tokens[0, :6].tolist() == [R, A, B, C, D, B]
    seen = [np.flatnonzero(row).tolist() for row in block.mask[0, :6]]
    assert seen == [[0], [0, 1], [0, 1, 2], [0, 1, 3], [0, 4], [0, 4, 5]]
    tokens, positions, offsets = (array.tolist() for array in packed)
    assert offsets == [0, 6, 9, 9, 12]
    assert tokens == [R, A, B, C, D, B, R, A, B, R, A, D] + [-1] * 16
    assert positions == [10, 11, 12, 12, 11, 12, 3, 4, 5, 7, 8, 8] + [-1] * 16
    assert emitted.tolist() == [[A, C, D], [A, D, -1], [-1, -1, -1], [D, B, -1]]
    assert [array.tolist() for array in best] == [[1, 0, 0, 2], [3, 2, 0, 2]]


def test_bad_arguments():
    with pytest.raises(ValueError, match="root_position must be at least 0; got -1"):
        js.ExplicitDrafts.from_paths([PATHS], -1)
    with pytest.raises(TypeError, match="verdict must be a Verdict; got NoneType"):
        jax.eval_shape(lambda: js.ExplicitDrafts.from_paths([PATHS], 0).best_path(None))
