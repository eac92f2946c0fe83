"""What the last release showed its users: its examples, its doc blocks and its names.

`python -m tests.releases.last_release` records this checkout as the last release.
"""

import argparse
import ast
import contextlib
import inspect
import json
from pathlib import Path
from unittest import mock

import jaxspec as js
from jaxspec import cli
from tests import public
from tests.manual.programs import blocks_by_file

RECORD = Path(__file__).with_suffix(".json")


def recorded():
    return json.loads(RECORD.read_text(encoding="utf-8"))


def names():
    """The members of each exported name, and the flags of each command."""
    members = {name: _members(value) for name, value in public.exported().items()}
    return members | dict(_flags("jaxspec", _parser()))


def programs_to_run(released, current):
    """The released code that today's manual does not run anyway, by file.

    A page's blocks build on each other, so they run up to the last one that has changed.
    """
    programs = {}
    for name, blocks in released.items():
        today = [_syntax(block) for block in current.get(name, [])]
        changed = [index for index, block in enumerate(blocks) if _syntax(block) not in today]
        if changed:
            programs[name] = "".join(blocks[: changed[-1] + 1])
    return programs


def _syntax(block):
    """The block without its comments and its layout."""
    return ast.dump(ast.parse(block))


def _members(value):
    is_class = inspect.isclass(value) and public.is_ours(value)
    return sorted({*public.members(value), *public.fields(value)}) if is_class else []


def _parser():
    """The parser that `cli.main` builds."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse, contextlib.suppress(SystemExit):
        cli.main([])
    return parse.call_args.args[0]


def _flags(command, parser):
    yield command, sorted(flag for action in parser._actions for flag in action.option_strings)
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for name, inner in action.choices.items():
                yield from _flags(f"{command} {name}", inner)


if __name__ == "__main__":
    record = {
        "version": js.__version__,
        "names": {name: " ".join(parts) for name, parts in names().items()},
        "blocks": blocks_by_file(),
    }
    RECORD.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
