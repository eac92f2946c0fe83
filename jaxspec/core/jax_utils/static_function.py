"""Functions in the static fields of a pytree, compared by what they do where that can be known."""

import functools
import types
from collections.abc import Callable, Iterator

import jax
import numpy as np

_CONSTANTS = (type(None), bool, int, float, str, bytes, np.generic, np.dtype)
_PURE_PACKAGES = ("jax", "math", "numpy")


class StaticFunction:
    """Makes a `lambda` that is evaluated again equal to the last, so that nothing recompiles.

    Two functions are equal if their code is, and so is every value that it names. One that names an
    object which could change unseen, such as a NumPy array or a Flax module, equals only itself.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self._visited: list[object] = []  # Alive, so that their ids stay their own.
        try:
            # Now, not when compared: by then its names may be bound to other values.
            self._description = self._describe(function)
        except (_MayChange, RecursionError):
            self._description = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticFunction):
            return NotImplemented
        is_alike = self._description is not None and self._description == other._description
        return is_alike or self.function == other.function

    def __hash__(self) -> int:
        return hash(getattr(self.function, "__code__", type(self.function)))

    def __repr__(self) -> str:
        return repr(self.function)

    @property
    def name(self) -> str:
        """What to know the function by in another process."""
        return getattr(self.function, "__qualname__", type(self.function).__qualname__)

    def _describe(self, value: object) -> object:
        if isinstance(value, _CONSTANTS):
            return type(value), repr(value)  # 1 and 1.0 differ, and so do 0.0 and -0.0.
        if type(value) is tuple or type(value) is list:
            return type(value), *map(self._describe, value)
        if type(value) is dict:
            return dict, *map(self._describe, value.items())
        if type(value) is functools.partial:
            return functools.partial, self._describe((value.func, value.args, value.keywords))
        if isinstance(value, jax.Array) or _is_from_pure_package(value):
            self._visited.append(value)
            return id(value)
        if not isinstance(value, types.FunctionType) or vars(value):
            raise _MayChange
        for index, earlier in enumerate(self._visited):
            if earlier is value:
                return "again", index
        self._visited.append(value)
        return value.__code__, self._describe(_named_by(value))


class _MayChange(Exception):
    pass


def _is_from_pure_package(value: object) -> bool:
    """Whether it is a module or a class, such as a dtype, of one of those packages."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _PURE_PACKAGES
    return isinstance(value, type) and value.__module__.partition(".")[0] in _PURE_PACKAGES


def _named_by(function: types.FunctionType) -> tuple[object, ...]:
    """Its defaults, and the values of its free and global variables."""
    try:
        free = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # One is not bound yet.
        raise _MayChange from None
    scope = function.__globals__
    in_scope = {name: scope[name] for name in _names(function.__code__) if name in scope}
    return function.__defaults__, function.__kwdefaults__, free, in_scope


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
