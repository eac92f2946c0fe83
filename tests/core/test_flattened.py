"""A `Flattened` rebuilds to what Flax would give, whatever was done to the module before."""

import jax
import numpy as np
import pytest
from flax import nnx

from jaxspec.core.jax_utils.flattened import flattened


class Part(nnx.Module):
    def __init__(self, value):
        self.weight, self.bias, self.scale = nnx.Param(value), nnx.Param(-value), 1


class OtherPart(Part):
    pass


class Whole(nnx.Module):
    def __init__(self):
        self.parts, self.head = nnx.List([Part(value) for value in range(1, 12)]), Part(12)


def assert_rebuilds(module):
    rebuilt = jax.tree.map(lambda leaf: leaf, flattened(module))
    assert repr(jax.tree.flatten(rebuilt)) == repr(jax.tree.flatten(module))


EDITS = {
    "a value": lambda m: m.head.weight.set_value(99),
    "a pytree as a value": lambda m: m.head.weight.set_value((1, 2)),
    "metadata": lambda m: m.head.weight.set_metadata(tag="new"),
    "a variable": lambda m: setattr(m.head, "weight", nnx.Cache(99)),
    "a shared variable": lambda m: setattr(m.head, "weight", m.parts[0].bias),
    "a setting": lambda m: setattr(m.parts[3], "scale", 2),
    "a setting made data": lambda m: setattr(m.head, "scale", nnx.data(1)),
    "a new attribute": lambda m: setattr(m.head, "lora", Part(99)),
    "a deletion": lambda m: delattr(m.head, "bias"),
    "a module": lambda m: setattr(m, "head", Part(99)),
    "a class": lambda m: setattr(m.head, "__class__", OtherPart),
    "a longer list": lambda m: m.parts.append(Part(99)),
    "another order": lambda m: m.parts.reverse(),
    "a bare array": lambda m: setattr(m, "table", np.ones(2)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_between_two_calls_is_seen(edit):
    module = Whole()
    for step in (id, id, edit, id):
        step(module)
        assert_rebuilds(module)


def test_a_container_that_changes_in_place_is_seen():
    module = Whole()
    module.extra = nnx.data([])
    assert_rebuilds(module)
    module.extra.append(99)
    assert_rebuilds(module)


def test_flax_flattens_neither_the_same_module_again_nor_its_updated_copy(monkeypatch):
    module, flatten, trees = jax.tree.map(abs, Whole()), jax.tree.flatten, []
    monkeypatch.setattr(jax.tree, "flatten", lambda x, *rest: trees.append(x) or flatten(x, *rest))
    first, copy = flattened(module), jax.tree.map(lambda value: value + 1, module)
    assert flattened(copy).structures[0] is flattened(module).structures[0] is first.structures[0]
    assert flattened(copy).leaves() == jax.tree.leaves(copy)
    assert trees == [module]
