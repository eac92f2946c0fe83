import jax.numpy as jnp
import pytest
from jaxtyping import TypeCheckError

import jaxspec as js
from jaxspec.core.jax_utils.mesh import axis_names
from jaxspec.core.words import ends_with, table_rows

pytestmark = pytest.mark.quick


def test_shapes_are_enforced_inside_the_library():
    with pytest.raises(TypeCheckError, match=r"parameters of .*ends_with"):
        ends_with(jnp.zeros((2, 3), int), jnp.zeros((1, 4, 3), int))
    with pytest.raises(TypeCheckError, match=r"return value of .*table_rows"):
        table_rows("eos", jnp.zeros((1, 4)), 2)


def test_a_function_without_shapes_has_its_return_type_enforced():
    with pytest.raises(Exception, match=r"axis_names\(\) return .* violates type hint"):
        axis_names((1,))


def test_an_argument_of_the_wrong_type_reaches_the_librarys_message():
    with pytest.raises(ValueError, match="backend must be 'auto', 'xla' or 'pallas'; got 3"):
        js.sample(jnp.zeros(2, jnp.uint32), jnp.zeros((1, 4)), backend=3)
