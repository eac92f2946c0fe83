"""Functions in the static fields of a pytree, compared by what they do where that can be known."""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.core import Tracer

_CONSTANTS = (type(None), bool, int, float, str, bytes, np.generic, np.dtype)
_PURE_PACKAGES = ("jax", "math", "numpy")

# Every instance, by its id. Those that live on are in the keys of `jit`'s caches.
_ALIVE: "weakref.WeakValueDictionary[int, StaticFunction]" = weakref.WeakValueDictionary()


class StaticFunction:
    """Makes a `lambda` that is evaluated again equal to the last, so that nothing recompiles.

    Two functions are equal if their code is, and so is every value that it names. One that names a
    mutable object, such as a NumPy array or a Flax module, equals only itself.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self.function = function
        self._visited: list[object] = []  # Kept alive, so that no other object gets their ids.
        self._mutable: str | None = None  # In words, the first mutable object that it names.
        # The values are read now: by the time of a comparison, the names may be bound to others.
        try:
            self._snapshot = self._describe_function(function)
        except RecursionError:
            self._snapshot, self._mutable = [], "a container that holds itself"
        _ALIVE[id(self)] = self

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticFunction):
            return NotImplemented
        is_alike = self._mutable is None and self._snapshot == other._snapshot
        return is_alike or self.function == other.function

    def __hash__(self) -> int:
        return hash(getattr(self.function, "__code__", type(self.function)))

    def __repr__(self) -> str:
        return repr(self.function)

    @property
    def name(self) -> str:
        """What to know the function by in another process."""
        return getattr(self.function, "__qualname__", type(self.function).__qualname__)

    def reason_to_recompile(self) -> str | None:
        """Why `jit` keeps compiling new versions of this function, or None if it does not."""
        if any(isinstance(value, Tracer) for value in self._visited):
            return None  # It was made under the caller's own `jit`, whose cache decides.
        code, alive = _code_of(self.function), (ref() for ref in _ALIVE.valuerefs())
        others = (each for each in alive if each is not None and each is not self)
        compiled = [each for each in others if _code_of(each.function) == code]
        if not compiled or self in compiled:
            return None
        if any(each._snapshot == self._snapshot for each in compiled):
            return f"it is made anew and names {self._mutable}, which could have changed in place"
        if all(each == compiled[0] for each in compiled):
            return None  # The second version may be a draft beside its target.
        last = compiled[-1]._snapshot
        changed = next((name for name, value in self._snapshot if (name, value) not in last), "")
        subject = f"`{changed}`, which it names," if changed else "it"
        return f"{subject} is another object or value each time"

    def _describe_function(self, function: object) -> list[tuple[str, object]]:
        """The function's code, under an empty name, and then each value that it names."""
        if not _is_readable(function):
            return [("", self._describe("itself", function))]
        self._visited.append(function)
        named = [(name, self._describe(name, value)) for name, value in _named_by(function)]
        return [("", getattr(function, "__code__", functools.partial)), *named]

    def _describe(self, name: str, value: object) -> object:
        """A snapshot of `value`, which the variable `name` holds, that `==` can compare."""
        if isinstance(value, _CONSTANTS):
            return type(value), repr(value)  # 1 and 1.0 differ, and so do 0.0 and -0.0.
        if type(value) is tuple or type(value) is list:
            return type(value), *(self._describe(name, item) for item in value)
        if type(value) is dict:
            return dict, *(self._describe(name, item) for item in value.items())
        if _is_readable(value):
            for index, earlier in enumerate(self._visited):
                if earlier is value:
                    return "again", index
            return self._describe_function(value)
        if not (isinstance(value, jax.Array) or _is_from_pure_package(value)):
            self._mutable = self._mutable or f"the {type(value).__name__} in `{name}`"
        self._visited.append(value)
        return id(value)


def _is_readable(value: object) -> bool:
    """Whether it is a function whose every input `_named_by` finds."""
    is_plain = isinstance(value, types.FunctionType) and not vars(value)
    return is_plain or type(value) is functools.partial


def _is_from_pure_package(value: object) -> bool:
    """Whether it is a module or a class, such as a dtype, of one of `_PURE_PACKAGES`."""
    if isinstance(value, types.ModuleType):
        return value.__name__.partition(".")[0] in _PURE_PACKAGES
    return isinstance(value, type) and value.__module__.partition(".")[0] in _PURE_PACKAGES


def _code_of(function: Callable[..., object]) -> object:
    """What all versions of a function share: the code under its wrappers, or else its class."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _code_of(function.func)
    return getattr(function, "__code__", type(function))


def _named_by(function: object) -> Iterator[tuple[str, object]]:
    """A partial's arguments, or a function's defaults and its free and global variables."""
    if isinstance(function, functools.partial):
        yield from {"func": function.func, "args": function.args}.items()
        yield from function.keywords.items()
        return
    assert isinstance(function, types.FunctionType)
    code, scope = function.__code__, function.__globals__
    parameters = code.co_varnames[: code.co_argcount]
    yield from zip(parameters[::-1], (function.__defaults__ or ())[::-1], strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # The variable is not bound yet, so its cell will change.
            yield name, cell
    yield from ((name, scope[name]) for name in dict.fromkeys(_names(code)) if name in scope)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
