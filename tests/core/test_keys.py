import jax
import numpy as np

import jaxspec as js

KEY = jax.random.key(0)


def words(keys):
    return {tuple(pair) for pair in np.reshape(jax.random.key_data(keys), (-1, 2)).tolist()}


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
