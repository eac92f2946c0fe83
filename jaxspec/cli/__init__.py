"""The `jaxspec` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jax

from jaxspec import __version__
from jaxspec.cli import chat, check, demo, generate, info, train, train_toy, tune
from jaxspec.cli.interrupts import INTERRUPTED
from jaxspec.cli.printing import report

_COMMANDS = {
    "chat": chat,
    "check": check,
    "demo": demo,
    "generate": generate,
    "info": info,
    "train": train,
    "train-toy": train_toy,
    "tune": tune,
}
# A warning is raised under `python -W error`.
_FAILURES = (ValueError, TypeError, OSError, ImportError, Warning, jax.errors.JaxRuntimeError)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # A script that abbreviated a flag would break once another began the same way.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Bad input gives one line, not a traceback."""
    parser = _Parser(prog="jaxspec", description="Exact sampling and speculative decoding for JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    args = parser.parse_args(argv)
    args.date = datetime.now().isoformat()
    # Another program that calls `main` keeps its own streams, signals and JAX settings.
    args.owns_process = argv is None
    if args.owns_process:
        _set_up_process()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: report(args.command, "warning", message)
            return _COMMANDS[args.command].run(args)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except _FAILURES as error:
        if os.environ.get("JAXSPEC_DEBUG"):
            raise
        report(args.command, "error", error)
        return 1


def _set_up_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper):  # A bad byte then spoils only its own message.
        sys.stdin.reconfigure(errors="surrogateescape")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", str(Path(caches, "jaxspec")))
