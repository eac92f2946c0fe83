import jax
import jax.extend.random
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.keys import derive

pytestmark = pytest.mark.quick

KEY = jax.random.key(0)


def words(keys):
    return {tuple(pair) for pair in np.reshape(jax.random.key_data(keys), (-1, 2)).tolist()}


def test_a_derivation_is_the_threefry_of_jax():
    key0, key1, tag, counter = np.random.default_rng(0).integers(2**32, size=(4, 9), dtype="uint32")
    wanted = jax.extend.random.threefry2x32_p.bind(key0, key1, tag, counter)
    np.testing.assert_array_equal(derive(np.stack([key0, key1], -1), tag, counter).T, wanted)


def test_no_derived_key_is_one_that_a_user_could_split_off():
    requests = js.request_keys(KEY, 50)
    draws = js.draw_keys(KEY, np.arange(50), js.Role.TOKEN)
    assert not (words(requests) | words(draws)) & words(jax.random.split(KEY, 1000))


def test_every_address_has_its_own_key():
    requests, grid = js.request_keys(KEY, 3), np.mgrid[:4, :5].reshape(2, 1, 20)
    keys = [words(js.draw_keys(requests, grid[0], role, grid[1])) for role in js.Role]
    assert len(set().union(*keys)) == 3 * 20 * len(js.Role)


def test_a_request_key_does_not_depend_on_the_batch_size():
    assert np.all(js.request_keys(KEY, 2) == js.request_keys(KEY, 9)[:2])


@pytest.mark.parametrize(
    ("address", "error", "message"),
    [
        ((0, js.Role.DRAFT, 2**20), ValueError, "node must be from 0 to 1048575; got 1048576"),
        ((0, js.Role.DRAFT, [0, -1]), ValueError, r"node must be .* got -1 at index \[1\]"),
        ((0, js.Role.DRAFT, 1.5), TypeError, "node must hold integers; got 1.5"),
        ((0.7, js.Role.DRAFT), TypeError, "position must hold integers; got 0.7"),
        ((-1, js.Role.DRAFT), ValueError, "position must be at least 0; got -1"),
        ((2**32, js.Role.DRAFT), ValueError, "position must be within the range of int32"),
        ((0, "draft"), TypeError, "role must be a Role, such as Role.DRAFT; got 'draft'"),
        ((0, 16), TypeError, "role must be a Role, such as Role.DRAFT; got 16"),
        (([0, 1], js.Role.DRAFT, [0, 1, 2]), ValueError, r"line up .* \(\(\), \(2,\), \(3,\)\)"),
    ],
)
def test_bad_addresses(address, error, message):
    with pytest.raises(error, match=message):
        js.draw_keys(KEY, *address)


def test_a_traced_node_out_of_range_takes_no_other_address():
    @jax.jit
    def keys(nodes):
        return [js.draw_keys(KEY, 0, role, nodes) for role in js.Role]

    found = keys(np.array([0, 2**20 - 1, 2**20, -1]))
    assert len(set().union(*map(words, found))) == 4 * len(js.Role)


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_wide_keys_are_told_apart_by_every_word_and_may_be_raw(kind):
    raw = np.eye(5, 4, dtype=np.uint32)
    typed = jax.random.wrap_key_data(raw, impl=kind)
    requests = js.request_keys(typed, 5)
    assert len(words(requests)) == 5
    assert np.all(jax.vmap(lambda key: js.request_keys(key[None], 1)[0])(typed) == requests)
    with jax.default_prng_impl(kind):
        assert np.all(js.request_keys(raw, 5) == requests)
    with pytest.raises(TypeError, match=r"key must come from .* got uint32\[5, 4\]"):
        js.request_keys(raw, 5)
