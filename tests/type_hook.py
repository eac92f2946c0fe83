"""The run-time type checker that pyproject.toml has jaxtyping put on every function of jaxspec."""

from typing import get_args

from jaxtyping import AbstractArray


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
