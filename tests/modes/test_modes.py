"""Every public function gives the same results under each of JAX's global switches."""

import contextlib
import functools
import inspect
import re

import jax
import numpy as np
import pytest

import jaxspec as js
from tests.compilations import compilations
from tests.modes import calls
from tests.modes.calls import CALLS

pytestmark = pytest.mark.modes

each_call = pytest.mark.parametrize("name", CALLS)


def run(name, keys=None):
    """The call's results on the host. The keys are `rbg`'s, as all other tests use Threefry's."""
    keys = jax.random.split(jax.random.key(0, impl="rbg")) if keys is None else keys
    results = CALLS[name](*[keys] * len(inspect.signature(CALLS[name]).parameters))

    def on_host(leaf):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    leaves = jax.tree.leaves_with_path(results)
    return {jax.tree_util.keystr(path): on_host(leaf) for path, leaf in leaves}


by_default = functools.cache(run)


def assert_as_by_default(name, results):
    expected = by_default(name)
    assert results.keys() == expected.keys()
    for path, value in results.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(value, expected[path], 1e-4, 1e-5, err_msg=path, strict=True)
        else:
            np.testing.assert_array_equal(value, expected[path], path)


@each_call
def test_a_second_call_compiles_nothing(name):
    by_default(name)
    with compilations() as compiled:
        run(name)
    assert compiled == []


@contextlib.contextmanager
def compiled_modes():
    """Together, since each on its own would compile everything once more."""
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.enable_x64(True),
        jax.default_prng_impl("rbg"),
    ):
        yield


@each_call
def test_strict_promotion_x64_and_raw_rbg_keys_change_nothing(name):
    with compiled_modes():
        results = run(name, jax.random.split(jax.random.PRNGKey(0)))
    assert_as_by_default(name, results)


def test_the_check_of_exactness_passes_under_those_modes():
    with compiled_modes():
        calls.checking_exactness()


@each_call
def test_disabling_jit_changes_nothing(name):
    with jax.disable_jit():
        results = run(name)
    assert_as_by_default(name, results)


def test_no_public_function_is_left_out():
    public = {name for name in js.__all__ if inspect.isfunction(getattr(js, name))}
    called = set(re.findall(r"(?:js|testing)\.(\w+)\(", inspect.getsource(calls)))
    assert (public | set(js.testing.__all__)) - called == {"load_tokenizer"}  # It uses no JAX.
