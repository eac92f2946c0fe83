"""The run-time type checker that pyproject.toml has jaxtyping put on every function of jaxspec."""

import functools
from typing import Any, ForwardRef, get_args

import jaxtyping
from jaxtyping import AbstractArray, jaxtyped


def check(function):
    """Enforces shapes and the return type. Other parameters may hold a user's bad input."""
    from beartype import beartype  # `--jaxtyping-packages=` runs the tests without it.

    function.__annotations__ = {
        name: annotation
        for name, annotation in function.__annotations__.items()
        if name == "return" or has_shape(annotation)
    }
    return beartype(function)


def has_shape(annotation):
    is_array = isinstance(annotation, type) and issubclass(annotation, AbstractArray)
    return is_array or any(map(has_shape, get_args(annotation)))


def check_shapeless_functions_quickly():
    """Spares them jaxtyping's wrapper, which generates code each time that a closure is made."""

    def decorate(typechecker, function):
        hints = function.__annotations__
        result = hints.get("return", Any)
        may_have_shapes = any(isinstance(x, str) or has_shape(x) for x in hints.values())
        if isinstance(function, type) or may_have_shapes or _is_quoted(result):
            return jaxtyped(function, typechecker=typechecker)
        returning = _returning(function.__module__, function.__qualname__, result)

        @functools.wraps(function)
        def checked(*args, **kwargs):
            __tracebackhide__ = True
            return returning(function(*args, **kwargs))

        return checked

    jaxtyping.jaxtyped = lambda typechecker: functools.partial(decorate, typechecker)


def _is_quoted(hint):
    return isinstance(hint, str | ForwardRef) or any(map(_is_quoted, get_args(hint)))


@functools.cache
def _returning(module, name, hint):
    """Returns its argument, if that is what the function of this name may return."""

    def identity(result) -> hint:
        return result

    identity.__module__, identity.__qualname__ = module, name
    identity.__name__ = name.rpartition(".")[2]  # By it, beartype lets `__eq__` be NotImplemented.
    return check(identity)
