"""Describes what a release promises. To add one: `python -m tests.releases.interface`."""

import argparse
import contextlib
import enum
import inspect
import json
from pathlib import Path
from unittest import mock

import jaxspec as js
from jaxspec import cli
from tests import public

FOLDER = Path(__file__).parent


def interface():
    exported = public.exported()
    classes = {name: cls for name, cls in exported.items() if inspect.isclass(cls)}
    return {
        "names": {name: attributes(value) for name, value in exported.items()},
        "protocols": {
            name: sorted(public.members(cls))
            for name, cls in classes.items()
            if getattr(cls, "_is_protocol", False)
        },
        "enums": {
            f"{name}.{member.name}": member.value
            for name, cls in classes.items()
            if issubclass(cls, enum.Enum)
            for member in cls
        },
        "tuples": {name: [*cls._fields] for name, cls in classes.items() if issubclass(cls, tuple)},
        "signatures": {name: signature(function) for name, function in public.functions().items()},
        "flags": dict(flags(parser(), "jaxspec")),
    }


def attributes(value):
    is_class = inspect.isclass(value) and public.is_ours(value)
    return sorted({*public.members(value), *public.fields(value)}) if is_class else []


def signature(function):
    """The parameters as they are written, without their types: `["key", "*", "position=0"]`."""
    bare = [
        each.replace(annotation=each.empty, default=described(each.default))
        for each in inspect.signature(function).parameters.values()
    ]
    return [part for part in str(inspect.Signature(bare))[1:-1].split(", ") if part]


def described(default):
    """The same on every version of Python and JAX."""
    is_named = default is not inspect.Parameter.empty and hasattr(default, "__name__")
    return default.__name__ if is_named else default


def parser():
    """The one that `main` builds."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse, contextlib.suppress(SystemExit):
        cli.main([])
    return parse.call_args.args[0]


def flags(parser, command):
    for index, action in enumerate(each for each in parser._actions if not each.option_strings):
        if action.nargs == argparse.PARSER:
            for name, inner in action.choices.items():
                yield from flags(inner, f"{command} {name}")
        else:
            yield f"{command} #{index}", flag(action)
    for action in parser._actions:
        yield from ((f"{command} {option}", flag(action)) for option in action.option_strings)


def flag(action):
    return {
        "values": action.nargs,
        "default": repr(action.default),
        "choices": list(action.choices or []),
        "required": action.required and action.nargs not in ("?", "*"),
    }


def as_json(described):
    """One entry a line."""
    sections = []
    for title, entries in described.items():
        lines = [f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries)]
        sections.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    text = as_json(interface())
    with (FOLDER / f"{js.__version__}.json").open("x", encoding="utf-8") as file:
        file.write(text)
