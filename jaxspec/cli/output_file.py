"""The file of `generate --output`, which a later run of the same command finishes.

`FILE.flags` records what decides the results. A later run must agree with all that it records:

- Format 1 is an object of the parsed flags, and has no `format_version`.
- Format 2 has those as `flags`, with the values that the sampling flags, `--backend` and `--dtype`
  came to. It adds `inputs`, which describes what was loaded, and `defaults`, which later runs take
  over.
"""

import argparse
import contextlib
import json
import sys
import warnings
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TextIO

import filelock

from jaxspec.checkpoints.checkpoint import (
    CONFIG_FILE,
    CheckpointSource,
    check_format_version,
    read_json,
    read_optional_json,
    reading_config,
)
from jaxspec.cli import controls, models
from jaxspec.cli.models import LoadedTokenizer
from jaxspec.cli.printing import failures_in, finite
from jaxspec.cli.prompt_file import Entry
from jaxspec.core.drafter import Drafter
from jaxspec.core.model import Model
from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.models.drafting.target_profile import draft_dtype
from jaxspec.ops import backend_info
from jaxspec.text.tokenizer import ByteTokenizer, fetch_tokenizer_files

FORMAT_VERSION = 2
_RESULT_START = b'{"index": '
# These arguments leave the samples as they are, or are checked by their content instead.
_NOT_COMPARED = (
    *("owns_process", "output", "json", "batch_size"),
    *("prompt", "prompts", "format", "commit", "date"),
)
# A record that lacks one of these was made without it.
_NEWER_FLAGS = ("after", "thinking_budget", "quantize")
_START_OVER = "To start over, delete it or choose another --output"


class Output:
    """Where results go. This base class is standard output, which always starts empty.

    Attributes:
        done: Each `(index, sample)` that is there already.
        failures: A note on each of those that has an error.
        defaults: Values that the run began with, for arguments that the user does not give.
    """

    def __init__(self, file: TextIO) -> None:
        self.file = file
        self.done: set[tuple[int, int]] = set()
        self.failures: list[str] = []
        self.defaults: JsonObject = {}

    def begin(self, model: Model, drafter: Drafter | None, tokenizer: LoadedTokenizer) -> None:
        """Gets ready for new results from these, or raises if the old ones came from others."""


@contextlib.contextmanager
def open_output(args: argparse.Namespace, entries: Sequence[Entry]) -> Iterator[Output]:
    """Standard output, or the locked file of `--output` once its prompts and flags are checked."""
    if args.output in (None, "-"):
        yield Output(sys.stdout)
        return
    path = Path(args.output).expanduser()
    if path.exists() and not path.is_file():
        raise ValueError(f"--output must be a regular file; got {path}")
    new_files = [each for each in (path, _flags_file(path)) if not each.exists()]
    with path.open("a", encoding="utf-8") as file, _locked(path):
        try:
            yield _ResumableOutput(file, path, args, entries)
        except Exception:
            file.close()
            if not path.stat().st_size:  # A run that failed before any result leaves nothing.
                for each in new_files:
                    each.resolve().unlink(missing_ok=True)
            raise


def _flags_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.flags")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    target = path.resolve()
    lock_file = target.with_name(f".{target.name}.jaxspec-lock")
    try:
        lock = filelock.FileLock(lock_file).acquire(blocking=False)
    except filelock.Timeout:
        raise ValueError(f"another run is writing {path}") from None
    with lock:
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows cannot delete an open file.
                lock_file.unlink()


class _ResumableOutput(Output):
    """A file of results. Nothing in it is changed until every check has passed."""

    def __init__(
        self, file: TextIO, path: Path, args: argparse.Namespace, entries: Sequence[Entry]
    ) -> None:
        super().__init__(file)
        self._path, self._flags_file = path, _flags_file(path)
        self._args, self._inputs = args, {}
        self._size = self._read_results(entries)
        given = {name: value for name, value in vars(args).items() if name not in _NOT_COMPARED}
        backend = backend_info(args.backend).name
        self._flags = given | vars(controls.params(args)) | {"backend": backend}
        self.defaults = {"date": args.date}
        if self.done and self._flags_file.exists():
            self._read_flags(given)
        elif self.done:
            problem = f"{self._flags_file} is missing, so only the prompts of {path} are checked"
            warnings.warn(problem, stacklevel=1)

    def begin(self, model: Model, drafter: Drafter | None, tokenizer: LoadedTokenizer) -> None:
        from jaxspec.training.resuming import as_json, matches  # Flax takes a while to import.

        inputs = _describe(self._args, model, drafter, tokenizer)
        changed = [name for name, old in self._inputs.items() if not matches(old, inputs.get(name))]
        if changed:
            names = " and the ".join(name.replace("_", " ") for name in changed)
            raise ValueError(f"since {self._path} was begun, the {names} changed. {_START_OVER}")
        if not self._inputs:
            flags = self._flags | {"dtype": draft_dtype(model).name}
            record = {"flags": flags, "inputs": as_json(inputs), "defaults": self.defaults}
            partial = self._path.with_name(f".{self._path.name}.jaxspec-flags")
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION} | record, indent=2))
            partial.replace(self._flags_file)
        self.file.truncate(self._size)

    def _read_results(self, entries: Sequence[Entry]) -> int:
        """Fills `done` and `failures`, and returns the file's size less a torn last line."""
        size = 0
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    record = _parsed(line)
                    if record is None and _is_torn(line) and not any(map(bytes.strip, lines)):
                        break
                    record = _as_result(f"{self._path}, line {number}", record, entries)
                    if line.endswith(b"\n"):
                        self.done.add((record["index"], record["sample"]))
                        self.failures.extend(failures_in(record, entries))
                size += len(line) if line.endswith(b"\n") else 0
        return size

    def _read_flags(self, given: JsonObject) -> None:
        """Takes over the recorded inputs and defaults, and raises if a flag has another value."""
        record = read_json(self._flags_file)
        with reading_config(self._flags_file):
            check_format_version(record.get("format_version", 1), FORMAT_VERSION)
            if "format_version" in record:
                old, new, self._inputs = dict(record["flags"]), self._flags, dict(record["inputs"])
                self.defaults = dict(record["defaults"])
            else:
                temperature = 1.0 if given["temperature"] is None else given["temperature"]
                old, new = record, given | {"temperature": temperature}
                self.defaults = _format_1_defaults(self._args, self._flags_file)
        if given["dtype"] is None:  # The default depends on the device, so the recorded one holds.
            self.defaults["dtype"] = new["dtype"] = old.get("dtype")
        for name, value in (dict.fromkeys(_NEWER_FLAGS) | old).items():
            if json.dumps(value) != json.dumps(new.get(name, value)):
                raise ValueError(
                    f"{self._path} was begun with --{name.replace('_', '-')} {value}; "
                    f"got {new[name]}. {_START_OVER}"
                )


def _format_1_defaults(args: argparse.Namespace, flags_file: Path) -> JsonObject:
    """The defaults of a run in format 1, where a long-rope model took its whole context."""
    defaults = {"date": datetime.fromtimestamp(flags_file.stat().st_mtime).isoformat()}
    if args.context_length is not None or args.model == models.TOY:
        return defaults
    file = CheckpointSource(args.model, args.commit).folder / CONFIG_FILE
    config = read_optional_json(file)
    if "long_factor" in (config.get("rope_scaling") or config.get("rope_parameters") or ()):
        return defaults | {"context_length": config.get("max_position_embeddings")}
    return defaults


def _describe(
    args: argparse.Namespace, model: Model, drafter: Drafter | None, tokenizer: LoadedTokenizer
) -> dict[str, object]:
    """What decides the results, apart from the flags and the prompts. An adapter is merged in."""
    from jaxspec.checkpoints.head_files import checksum
    from jaxspec.training.resuming import weights_digest

    tokenizer_files, drafter_files = [], []
    if not isinstance(tokenizer, ByteTokenizer):
        tokenizer_files = fetch_tokenizer_files(CheckpointSource(args.model, args.commit))
    if (draft := args.draft or args.heads) not in (None, models.TOY):
        drafter_files = CheckpointSource(draft).folder.glob(CONFIG_FILE)
    return {
        "model_weights": weights_digest(model),
        "model_config": getattr(model, "config", None),
        "tokenizer": [*map(checksum, tokenizer_files)],
        "drafter_weights": weights_digest(drafter),
        "drafter_config": next(map(checksum, drafter_files), None),
    }


def _parsed(line: bytes) -> JsonValue:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(line)


def _is_torn(line: bytes) -> bool:
    """Whether a line that is not JSON begins as a result does. A crash may also leave zeros."""
    return _RESULT_START.startswith(line.rstrip(b"\0\r\n")[: len(_RESULT_START)])


def _as_result(where: str, record: JsonValue, entries: Sequence[Entry]) -> JsonObject:
    match record:
        case {"index": int(index), "sample": int(), "input": dict(old), "finish_reason": _}:
            new = finite(entries[index].fields) if 0 <= index < len(entries) else {}
            # A template may print the keys of a message's objects in the order given.
            if new != old or json.dumps(new.get("messages")) != json.dumps(old.get("messages")):
                raise ValueError(f"{where}: answers a prompt that has changed. {_START_OVER}")
            return record
        case _:
            raise ValueError(f"{where}: not a result of this command. {_START_OVER}")
