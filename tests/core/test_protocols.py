"""The one rule by which optional members are found."""

from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxspec as js
from jaxspec.core import protocols
from jaxspec.core.drafter import reads_prompt_states, target_layers
from jaxspec.core.processor import as_processors
from jaxspec.core.protocols import implements

pytestmark = pytest.mark.quick

FAST_PATHS = {protocols.AdvancesThrough, protocols.AppliesToTree, protocols.AmendsDrafts}


def subclass(base, **members):
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(type("Own", (base,), members)))


def fast_paths(processor):
    return {hook for hook in FAST_PATHS if implements(processor, hook)}


def method(self, *args):
    raise AssertionError("it must not be called")


@pytest.mark.parametrize(
    ("overridden", "kept"),
    [
        ([], {protocols.AdvancesThrough, protocols.AppliesToTree}),
        (["init", "a_new_method"], {protocols.AdvancesThrough, protocols.AppliesToTree}),
        (["apply"], {protocols.AdvancesThrough}),
        (["apply", "apply_to_tree"], {protocols.AdvancesThrough, protocols.AppliesToTree}),
        (["advance"], set()),
        (["advance_through"], {protocols.AdvancesThrough}),
    ],
)
def test_a_fast_path_is_inherited_unless_what_it_restates_is_overridden(overridden, kept):
    child = subclass(js.Penalties, **dict.fromkeys(overridden, method))
    assert fast_paths(child()) == fast_paths(subclass(child)()) == kept


def test_overriding_a_helper_drops_the_fast_paths():
    parent = subclass(js.Penalties, scale=method, apply=method, apply_to_tree=method)
    assert protocols.AppliesToTree in fast_paths(subclass(parent)())
    assert protocols.AppliesToTree not in fast_paths(subclass(parent, scale=method)())


@pytest.mark.parametrize("base", [js.Penalties, js.LogitBias])
@pytest.mark.parametrize(
    "check",
    [lambda self: 1 / 0, lambda self, answer: 1 / 0, lambda self, **options: 1 / 0, True],
    ids=["no argument", "another argument", "any keywords", "an attribute"],
)
def test_an_unrelated_check_is_not_called(base, check):
    own = type("Own", (base,), {"check": check})
    jax.tree_util.register_pytree_node(own, lambda node: ((), node), lambda node, _: node)
    chain = as_processors([own([1.0] * 4) if base is js.LogitBias else own()], 4)
    assert len(chain.init(js.Sequences.start([[1]], 1), js.Stop().broadcast(1), 4)) == 1


def test_check_is_inherited_and_reaches_into_chains():
    words = js.BadWords([[4]])
    for processors in ([words], js.ProcessorChain((words,)), [js.ProcessorChain((words,))]):
        with pytest.raises(ValueError, match=r"BadWords\.words"):
            as_processors(processors, 4)
    with pytest.raises(ValueError, match="reset_token"):
        as_processors([subclass(js.TopPDecay, apply=method)(0.5, reset_token=4)], 4)


def test_a_chain_within_a_list_may_hold_functions_and_nothing_that_is_no_processor():
    chain = js.ProcessorChain((lambda logits, history: -logits,))
    edited = js.process_logits([chain], js.Sequences.start([[1]], 1), jnp.array([[1.0, 2.0]]))[0]
    assert edited.tolist() == [[-1, -2]]
    with pytest.raises(TypeError, match=r"processors\[0\]\[1\]"):
        as_processors([js.ProcessorChain((js.MinLength(1), "ban"))], 4)


def test_a_chain_within_a_list_keeps_its_place_in_the_state():
    """Exported functions take states of this structure."""
    chain = as_processors([js.ProcessorChain((js.MinLength(1),) * 2), js.MinLength(2)], 4)
    state = chain.init(js.Sequences.start([[1]], 1), js.Stop(3).broadcast(1), 4)
    assert (len(state), len(state[0])) == (2, 2)


def test_positional_arguments_may_have_any_name():
    assert implements(SimpleNamespace(shortened=lambda n: None), protocols.Shortens)
    assert not implements(SimpleNamespace(shortened=lambda: None), protocols.Shortens)


def test_an_attribute_is_no_method_and_not_none():
    assert target_layers(SimpleNamespace(target_layers=[1, 2])) == (1, 2)
    assert target_layers(SimpleNamespace(target_layers=None)) == ()
    assert target_layers(SimpleNamespace(target_layers=lambda model: [1])) == ()
    assert not reads_prompt_states(subclass(js.NgramDrafter, propose=method)())
    assert reads_prompt_states(SimpleNamespace())


def test_a_model_with_another_head_does_not_inherit_its_bit_exactness():
    def model(**members):
        return object.__new__(type("Own", (js.Transformer,), members))

    assert implements(model(), protocols.ListsInexactParts)
    assert not implements(model(head=method), protocols.ListsInexactParts)
