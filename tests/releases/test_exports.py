"""The bytes that `jax.export` wrote under release 0.2.0 still load and run."""

import dataclasses
import gzip
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.core.jax_utils.export import STORED_NAMES
from tests.releases import exports


def stored(name):
    data = (Path(__file__).parent / "0.2.0" / f"{name}.exported.gz").read_bytes()
    return jax.export.deserialize(bytearray(gzip.decompress(data)))


def test_a_stored_step_runs_on_todays_state():
    if jax.default_backend() != "cpu":
        pytest.skip("it was exported for a CPU")
    arguments = exports.step_arguments()
    old, new = stored("step").call(*arguments), exports.step(*arguments)
    assert jax.tree.structure(old) == jax.tree.structure(new)
    assert old.state.output.to_lists() == new.state.output.to_lists() != [[]]


def test_a_stored_function_of_a_constraint_runs_on_the_arrays_of_its_release():
    if jax.default_backend() != "cpu":
        pytest.skip("it was exported for a CPU")
    with np.load(Path(__file__).parent / "0.2.0" / "constraint.npz") as file:
        old = jax.tree.unflatten(jax.tree.structure(js.Constraint()), file.values())
    function, new = stored("constrain"), js.Constraint.json({"type": "boolean"}, js.ByteTokenizer())
    assert bytes(np.flatnonzero(np.isfinite(function.call(old))).tolist()) == b"ft"
    with pytest.raises(ValueError, match="mismatch"):
        function.call(new)


def test_every_stored_type_has_the_structure_that_it_had():
    arguments = exports.every_type()
    assert stored("types").in_tree == jax.tree.structure((arguments, {}))


def test_every_public_pytree_has_a_stored_name():
    classes = [value for name in js.__all__ if isinstance(value := getattr(js, name), type)]
    records = [cls for cls in classes if dataclasses.is_dataclass(cls) or issubclass(cls, tuple)]
    pytrees = {cls.__name__ for cls in records if jax.tree_util.is_tree_node(cls)}
    assert "Generation" in pytrees
    assert pytrees <= set(STORED_NAMES)
