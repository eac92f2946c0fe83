"""When two models made of new function objects share a compilation, and when they must not."""

import functools
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore:.*recompiles on every call")]

TABLE = jnp.eye(3)
SCALE = 1


def structure(fn):
    return jax.tree.structure(js.FunctionModel(fn, 3))


def closing_over(value):
    return lambda tokens: (value, tokens)


def with_default(value):
    return lambda tokens, value=value: (value, tokens)


def through_a_helper(value):
    helper = closing_over(value)
    return lambda tokens: helper(tokens)


def as_a_partial(value):
    return functools.partial(closing_over, value=value)


def recursive(value):
    def fn(tokens):
        return fn(value)

    return fn


MAKERS = [closing_over, with_default, through_a_helper, as_a_partial, recursive]


@pytest.mark.parametrize("make", MAKERS)
def test_functions_are_equal_if_what_they_name_is(make):
    values = [1, 1.0, True, 0.0, -0.0, "1", None, (1,), [1], {"a": 1}, {"a": 2}, TABLE, TABLE + 0]
    values += [jnp.float32, jnp.bfloat16, np.dtype("int8"), np.int8(1), jnp, np]
    first, second = ([structure(make(value)) for value in values] for _ in range(2))
    assert [[a == b for b in second] for a in first] == np.eye(len(values), dtype=bool).tolist()


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize(
    "value", [np.ones(2), types.SimpleNamespace(), pytest, types.SimpleNamespace]
)
def test_a_function_that_names_what_may_change_equals_only_itself(make, value):
    fn = make(value)
    assert structure(fn) == structure(fn) != structure(make(value))


def test_other_code_is_another_function():
    assert structure(lambda tokens: tokens + 1) != structure(lambda tokens: tokens + 2)


def test_a_new_lambda_sees_new_values_and_otherwise_is_not_traced(monkeypatch):
    traces, weights = [], {"table": TABLE}

    @jax.jit
    def run(model):
        traces.append(1)
        return model([[0]])[0, 0, 0]

    def result():
        return run(js.FunctionModel(lambda ids: (lambda: SCALE)() * weights["table"][ids], 3))

    assert (result(), result(), len(traces)) == (1, 1, 1)
    weights["table"] = 2 * TABLE
    assert result() == 2
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert (result(), result(), len(traces)) == (6, 6, 3)


def test_a_cursor_model_made_again_has_the_same_structure():
    def made(width):
        model = js.CursorModel(closing_over, 3, make_cache=lambda n: jnp.zeros((1, n, width)))
        return jax.tree.structure(model)

    assert made(3) == made(3) != made(4)


class TestTheWarning:
    @staticmethod
    def warnings_by_call(*makers):
        """Makes a model with each of `makers` in turn, and passes it to one jitted function."""
        run, found = jax.jit(lambda model: 0), []
        for make in makers:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                run(make())
            found.append("".join(str(each.message) for each in caught))
        return found

    def test_names_the_mutable_object_at_the_first_needless_compilation(self):
        table = np.eye(3)
        makers = [lambda: js.FunctionModel(lambda ids: table[ids], 3)] * 2
        first, second = self.warnings_by_call(*makers)
        assert not first
        assert "fn recompiles on every call" in second
        assert "the ndarray in `table`" in second

    @pytest.mark.parametrize(
        ("wrap", "reason"),
        [
            (lambda table: lambda ids: table[ids], "`table`, which it names, is another object"),
            (lambda table: functools.partial(jnp.take, a=table), "`a`, which it names, is"),
            (lambda table: jax.jit(lambda ids: table[ids]), "it is another object"),
        ],
    )
    def test_names_what_keeps_changing_but_allows_a_target_and_a_draft(self, wrap, reason):
        makers = [lambda: js.RecurrentModel(wrap(TABLE + 1), 3, initial_state=TABLE)] * 3
        first, second, third = self.warnings_by_call(*makers)
        assert not first + second
        assert reason in third

    def test_covers_make_cache(self):
        row = np.zeros(3)
        makers = [lambda: js.CursorModel(jnp.sin, 3, make_cache=lambda n: row * n)] * 2
        assert "make_cache recompiles" in self.warnings_by_call(*makers)[1]

    def test_is_silent_when_nothing_recompiles(self):
        table = np.eye(3)

        def defined_once(ids):
            return table[ids]

        makers = [
            lambda: js.FunctionModel(defined_once, 3),
            lambda: js.FunctionModel(lambda weights, ids: (weights * TABLE)[ids], 3, TABLE + 1),
        ]
        assert self.warnings_by_call(*makers * 3) == [""] * 6
