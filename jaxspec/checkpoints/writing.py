"""The one writer of checkpoints: a folder holds the old one whole, or the new one.

New weights take a name that only their own config leads to, so the one rename that replaces the
config switches both. Before that, a save lists in a journal the files that it adds or makes
obsolete. Nothing else is ever deleted, even when the next save clears up after a killed one.
"""

import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxspec.checkpoints.checkpoint import CONFIG_FILE, read_json
from jaxspec.core.types import JsonObject

SCRATCH, LOCK, _JOURNAL = ".jaxspec-saving", ".jaxspec-saving.lock", "journal"
_DIGITS = 16


@dataclass(frozen=True)
class FileLayout:
    """How a format names its weights.

    Attributes:
        stem: How the file's name begins.
        digest: The hexadecimal digits that a config puts in the name.
        final_name: If given, the file moves here once its config is in place.
    """

    stem: str
    digest: Callable[[JsonObject], str]
    final_name: str | None = None

    def own_name(self, config: JsonObject) -> str:
        """The name that only `config` leads to."""
        return f"{self.stem}-{self.digest(config)[:_DIGITS]}.safetensors"

    @property
    def pattern(self) -> str:
        """Matches every `own_name`."""
        return f"{self.stem}-{'[0-9a-f]' * _DIGITS}.safetensors"


def write_checkpoint(
    folder: Path,
    layout: FileLayout,
    tensors: dict[str, np.ndarray],
    describe: Callable[[Path], JsonObject],
) -> None:
    """Replaces the checkpoint in `folder`, or raises and leaves it as it was.

    Args:
        folder: Created if need be. Any config in it must be one of `layout`'s.
        layout: The format's names.
        tensors: The weights.
        describe: Gives the config, from the file of weights.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # Saves take turns, so that none clears the files of another that is still running.
        with FileLock(folder / LOCK):
            try:
                _tidy(folder, layout)  # First, as a killed save may be what fills the disk.
                _write(folder, layout, tensors, describe)
            finally:
                _tidy(folder, layout)
                with suppress(OSError):
                    (folder / LOCK).unlink()
    except (OSError, SafetensorError) as error:
        raise failure(folder, error) from error


def _write(
    folder: Path,
    layout: FileLayout,
    tensors: dict[str, np.ndarray],
    describe: Callable[[Path], JsonObject],
) -> None:
    scratch = folder / SCRATCH
    scratch.mkdir(exist_ok=True)
    staged_weights, staged_config = scratch / "weights", scratch / CONFIG_FILE
    save_file(tensors, staged_weights)
    config = describe(staged_weights)
    staged_config.write_text(json.dumps(config, indent=2) + "\n")
    shutil.copymode(staged_config, staged_weights)  # Otherwise only the owner can read them.
    weights = folder / layout.own_name(config)
    with (scratch / _JOURNAL).open("a") as journal:
        print(_current_name(folder, layout), "" if weights.exists() else weights.name, file=journal)
    for staged in (staged_weights, staged_config, scratch / _JOURNAL):
        with staged.open("rb+") as file:
            os.fsync(file.fileno())
    os.replace(staged_weights, weights)
    sync(folder)
    current = folder / CONFIG_FILE
    # Under an unchanged config that rename was the switch, so nothing may fail after it.
    if not (current.exists() and current.read_bytes() == staged_config.read_bytes()):
        os.replace(staged_config, current)
        sync(folder)


def _tidy(folder: Path, layout: FileLayout) -> None:
    """Clears what saves have left. The folder loads the same whichever of these steps fail."""
    with suppress(OSError):
        current, journal = _current_name(folder, layout), folder / SCRATCH / _JOURNAL
        listed = journal.read_text().split() if journal.exists() else []
        for path in sorted(folder.glob(layout.pattern)):
            if path.name == current and layout.final_name:
                os.replace(path, folder / layout.final_name)
            elif path.name != current and path.name in listed:
                path.unlink()
        shutil.rmtree(folder / SCRATCH)


def _current_name(folder: Path, layout: FileLayout) -> str:
    """The `own_name` of the folder's config; empty if the config is absent or damaged."""
    try:
        return layout.own_name(read_json(folder / CONFIG_FILE))
    except (FileNotFoundError, ValueError):
        return ""


def sync(path: Path) -> None:
    """Keeps a file, or a folder's renames, through a power cut, on file systems that can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def failure(folder: Path, error: OSError | SafetensorError) -> OSError:
    """A one-line error with the system's error number, which safetensors gives only as text."""
    quoted = re.search(r"\(os error (\d+)\)", str(error))
    number = int(quoted[1]) if quoted else getattr(error, "errno", None)
    message = f"cannot save to {folder}, which keeps what it held"
    if number is None:
        return OSError(f"{message}: {error}")
    return OSError(number, f"{message}: {os.strerror(number)}")
