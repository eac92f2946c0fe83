"""Everything that a user can call or read: the exported names, and their classes' members."""

import inspect

import jaxspec
import jaxspec.testing


def exported():
    """The functions, classes and aliases, by name."""
    return {name: getattr(jaxspec, name) for name in jaxspec.__all__} | {
        f"testing.{name}": getattr(jaxspec.testing, name) for name in jaxspec.testing.__all__
    }


def is_ours(value):
    is_named = inspect.isclass(value) or inspect.isfunction(value)
    return is_named and value.__module__.startswith("jaxspec.")


def members(cls):
    """The public methods, properties and constants that `cls` has from the library."""
    return {
        name: member
        for base in filter(is_ours, reversed(cls.__mro__))
        for name, member in vars(base).items()
        if not name.startswith("_") or name == "__call__"
    }


def fields(cls):
    """The public annotated fields, each with the class that declares it."""
    return {
        name: base
        for base in filter(is_ours, reversed(cls.__mro__))
        for name in inspect.get_annotations(base)
        if not name.startswith("_")
    }


def functions():
    """Every public function, constructor, method and property getter, by its dotted name."""
    found = {}
    for name, value in exported().items():
        if not is_ours(value):
            continue
        if not inspect.isclass(value):
            found[name] = value
            continue
        candidates = {"__init__": value.__init__} | members(value)
        for own, member in candidates.items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if is_ours(function) and inspect.isfunction(function):
                found[f"{name}.{own}"] = function
    return found
