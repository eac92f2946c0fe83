"""The file of `--output`, which a later run of the same command finishes."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from jaxspec.checkpoints.checkpoint import read_json
from jaxspec.cli.json_lines import failures_in, finite
from jaxspec.cli.prompt_file import Entry
from jaxspec.core.types import JsonObject, JsonValue

_OPENING = b'{"index": '
# These leave the samples as they are. Each line's prompt is compared instead of the file's name.
_MAY_CHANGE = ("owns_process", "prompt", "prompts", "format", "output", "json", "batch_size")
_START_OVER = "To start over, delete it or choose another --output"


class Output(NamedTuple):
    """Where results go, each `(index, sample)` that is there already, and those that failed."""

    file: TextIO
    done: set[tuple[int, int]]
    failures: list[str]


@contextlib.contextmanager
def open_output(args: argparse.Namespace, entries: Sequence[Entry]) -> Iterator[Output]:
    """Standard output, or the file. That is changed only once all of it is known to be ours."""
    if args.output in (None, "-"):
        yield Output(sys.stdout, set(), [])
        return
    path = Path(args.output).expanduser()
    if path.exists() and not path.is_file():
        raise ValueError(f"--output must be a regular file; got {path}")
    with path.open("a", encoding="utf-8") as file:
        _lock(file, path)
        output = Output(file, set(), [])
        size = _read_results(path, entries, output)
        _keep_flags(path, args, is_new=not output.done)
        file.truncate(size)
        yield output


def _lock(file: TextIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is writing {path}") from None


def _read_results(path: Path, entries: Sequence[Entry], output: Output) -> int:
    """Adds the file's results to `output`, and returns its size less a torn last line."""
    size = 0
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                record = _parsed(line)
                if record is None and _is_torn(line) and not any(map(bytes.strip, lines)):
                    break
                record = _as_result(f"{path}, line {number}", record, entries)
                if line.endswith(b"\n"):
                    output.done.add((record["index"], record["sample"]))
                    output.failures.extend(failures_in(record, entries))
            size += len(line) if line.endswith(b"\n") else 0
    return size


def _parsed(line: bytes) -> JsonValue:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(line)


def _is_torn(line: bytes) -> bool:
    """Whether it begins as a result does. A crash may also leave zeros."""
    return _OPENING.startswith(line.rstrip(b"\0\r\n")[: len(_OPENING)])


def _as_result(where: str, record: JsonValue, entries: Sequence[Entry]) -> JsonObject:
    match record:
        case {"index": int(index), "sample": int(), "input": fields, "finish_reason": _}:
            if not (0 <= index < len(entries) and finite(entries[index].fields) == fields):
                raise ValueError(f"{where}: answers a prompt that has changed. {_START_OVER}")
            return record
        case _:
            raise ValueError(f"{where}: not a result of this command. {_START_OVER}")


def _keep_flags(path: Path, args: argparse.Namespace, *, is_new: bool) -> None:
    """Notes the flags beside a new file, and holds a resumed one to them."""
    notes = path.with_name(f"{path.name}.flags")
    flags = {name: value for name, value in vars(args).items() if name not in _MAY_CHANGE}
    if is_new or not notes.exists():
        notes.write_text(json.dumps(flags, indent=2) + "\n")
        return
    for name, before in read_json(notes).items():
        if json.dumps(before) != json.dumps(flags.get(name, before)):
            raise ValueError(
                f"{path} was begun with --{name.replace('_', '-')} {before}; got {flags[name]}. "
                f"{_START_OVER}"
            )
