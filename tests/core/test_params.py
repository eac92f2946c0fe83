import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js

pytestmark = pytest.mark.quick


def test_scalar_parameters_are_hashable_values():
    assert len({js.SamplingParams(1, np.int64(5)), js.SamplingParams(1.0, 5, top_p=1)}) == 1


def test_without_filters_keeps_the_temperature():
    assert js.SamplingParams(0.5, 3, 0.9, 0.1).without_filters() == js.SamplingParams(0.5)


def test_none_turns_a_filter_off_in_its_row():
    params = js.SamplingParams(top_k=[None, 5], top_p=(0.5, None))
    assert (params.top_k.tolist(), params.top_p.tolist()) == ([0, 5], [0.5, 1.0])


def test_placeholders_are_not_checked():
    shapes = jax.eval_shape(lambda params: params, js.SamplingParams([0.5, 1.0]))
    assert shapes.temperature.shape == (2,)


def test_a_scalar_is_one_value_whatever_form_it_came_in():
    given = js.SamplingParams(jnp.float32(0.5), jnp.int8(3), jnp.bfloat16(0.25), np.array(0.0))
    assert [(type(each), each) for each in jax.tree.leaves(given)] == [
        (float, 0.5),
        (int, 3),
        (float, 0.25),
        (float, 0.0),
    ]
