"""Plain decoding by bundles of rows, and by parts of rows, changes no bit."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.core.model import PaddedBlock
from pallas_kernels.support import interpreting
from tests.pallas_kernels.layers.attention_cases import (
    MANY_PREFIXES,
    OWN_LENGTHS,
    QWEN_HEADS,
    assert_close,
    attend,
    in_groups,
    in_pages,
    make_case,
    reference,
)


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
@pytest.mark.parametrize(
    ("prefixes", "own_lengths", "size", "options"),
    [
        ([260, 0, 260], [0, 3, 70], 64, {}),
        pytest.param(MANY_PREFIXES, OWN_LENGTHS, 64, QWEN_HEADS, marks=pytest.mark.gpu),
        pytest.param(
            MANY_PREFIXES, OWN_LENGTHS, 16, {"heads": 5, "group": 7}, marks=pytest.mark.gpu
        ),
        pytest.param(MANY_PREFIXES[:8], OWN_LENGTHS[:8], 128, QWEN_HEADS, marks=pytest.mark.gpu),
    ],
)
def test_rows_that_read_a_prefix_together_keep_their_bits(
    backend, prefixes, own_lengths, size, options
):
    paged, case = in_groups(prefixes, own_lengths, size, **options)
    output = attend(paged, backend)
    assert_close(output, reference(case))
    for row in range(len(prefixes))[-8:]:
        alone = jax.tree.map(operator.itemgetter(slice(row, row + 1)), case)
        np.testing.assert_array_equal(output[row], attend(alone, backend)[0])


@pytest.mark.kernels
def test_a_bundle_holds_the_rows_in_use_that_share_most_and_the_longest_comes_first():
    from pallas_kernels.layers.attention.bundles import find_bundles
    from pallas_kernels.layers.attention.tiles import PageTable

    table = [[0, 1, 2, 3], [0, 8, 9, -1], [0, 1, 2, 4], [-1] * 4]
    pages = PageTable(jnp.array(table + [[0, 1, 2, page] for page in (5, 6, 7)]), 64)
    lengths = jnp.array([200, 130, 201, 0, 202, 203, 204])
    bundles = jax.jit(find_bundles, static_argnums=4)(
        lengths, lengths * 0 + 1, lengths < 204, pages, 4
    )
    none = 7
    assert bundles.rows[:4, :3].tolist() == [[0, 2, 4], *([row, none, none] for row in (5, 1, 3))]
    assert bundles.summary[:, 0].tolist() == [3, 1, 1, 1, 0, 0, -1]
    assert bundles.summary[0].tolist() == [3, 3, 201, 203]


@pytest.mark.kernels
@pytest.mark.parametrize("shares", [3, 25])
def test_the_parts_of_a_row_cover_each_of_its_lanes_once(shares):
    from pallas_kernels.layers.attention.bundles import find_bundles
    from pallas_kernels.layers.attention.parts import cut_into_parts

    @jax.jit
    def cut(lengths):
        return cut_into_parts(find_bundles(lengths, lengths * 0 + 1, lengths > 0, None, 1), shares)

    rng = np.random.default_rng(0)
    for _ in range(20):
        lengths = np.int32(4000 * rng.random(12) ** rng.integers(1, 9))
        parts, stored = jax.tree.map(np.array, cut(lengths))
        for row, (first, end) in enumerate(stored):
            ranges = parts.lanes[(parts.rows[:, 0] == row) & (parts.lanes[:, 1] > 0)]
            assert end == (lengths[row] and min(lengths[row] // 64 + 1, 8))
            assert [lane for each in ranges for lane in range(*each)] == list(range(end))
            assert not end or first + 1 == ranges[0, 1]


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
@pytest.mark.parametrize("way", ["parts", "bundles"])
def test_a_row_that_is_not_in_use_is_skipped(backend, way):
    copies = 1 if interpreting.value else {"parts": 32, "bundles": 400}[way]
    case = make_case([300 if way == "parts" else 5, 70] * copies, 320, nodes=1)
    in_use = jnp.array([[True], [False]] * copies)
    given = in_pages(case, 64) if way == "bundles" else case
    output = attend(given | {"block": PaddedBlock(**vars(case["block"]), in_use=in_use)}, backend)
    assert_close(output[::2], reference(case)[::2])
    assert not output[1::2].any()
