"""The bytes that `jax.export` wrote under each release still load and run."""

import dataclasses
import gzip

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.jax_utils.export import STORED_NAMES
from tests.releases import exports

every_release = pytest.mark.parametrize("release", exports.ADDED_TYPES)


def stored(release, name):
    data = (exports.folder_of(release) / f"{name}.exported.gz").read_bytes()
    return jax.export.deserialize(bytearray(gzip.decompress(data)))


@every_release
def test_a_stored_step_runs_on_todays_state(release):
    if jax.default_backend() != "cpu":
        pytest.skip("it was exported for a CPU")
    arguments = exports.step_arguments()
    old, new = stored(release, "step").call(*arguments), exports.step(*arguments)
    assert jax.tree.structure(old) == jax.tree.structure(new)
    assert old.state.output.to_lists() == new.state.output.to_lists() != [[]]


@every_release
def test_a_stored_function_of_a_constraint_runs_on_the_arrays_of_its_release(release):
    if jax.default_backend() != "cpu":
        pytest.skip("it was exported for a CPU")
    with np.load(exports.folder_of(release) / "constraint.npz") as file:
        old = jax.tree.unflatten(jax.tree.structure(js.Constraint()), file.values())
    function = stored(release, "constrain")
    new = js.Constraint.json({"type": "boolean"}, js.ByteTokenizer())
    assert bytes(np.flatnonzero(np.isfinite(function.call(old))).tolist()) == b"ft"
    if release == "0.2.0":  # Its arrays had other shapes.
        with pytest.raises(ValueError, match="mismatch"):
            function.call(new)
    else:
        np.testing.assert_array_equal(function.call(new), function.call(old))


@every_release
def test_every_stored_type_has_the_structure_that_it_had(release):
    arguments = exports.ADDED_TYPES[release]()
    assert stored(release, "types").in_tree == jax.tree.structure((arguments, {}))


def test_every_public_pytree_has_a_stored_name():
    classes = [value for name in js.__all__ if isinstance(value := getattr(js, name), type)]
    records = [cls for cls in classes if dataclasses.is_dataclass(cls) or issubclass(cls, tuple)]
    pytrees = {cls.__name__ for cls in records if jax.tree_util.is_tree_node(cls)}
    assert "Generation" in pytrees
    assert pytrees <= set(STORED_NAMES)
