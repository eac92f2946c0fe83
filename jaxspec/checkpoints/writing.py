"""The one writer of checkpoints: a folder holds the old one whole, or the new one.

New weights take a name that only their own config leads to, so the one rename that replaces the
config switches both.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxspec.checkpoints.checkpoint import CONFIG_FILE, read_json
from jaxspec.core.types import JsonObject

_SCRATCH, _LOCK = ".partial-", ".saving"
_DIGITS = 16


@dataclass(frozen=True)
class Layout:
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
    layout: Layout,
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
        with _locked(folder):
            _tidy(folder, layout)  # First, as a killed save may be what fills the disk.
            try:
                _write(folder, layout, tensors, describe)
            finally:
                _tidy(folder, layout)
    except (OSError, SafetensorError) as error:
        raise _failure(folder, error) from error


def _write(
    folder: Path,
    layout: Layout,
    tensors: dict[str, np.ndarray],
    describe: Callable[[Path], JsonObject],
) -> None:
    scratch = Path(tempfile.mkdtemp(dir=folder, prefix=_SCRATCH))
    staged_weights, staged_config = scratch / "weights", scratch / CONFIG_FILE
    save_file(tensors, staged_weights)
    config = describe(staged_weights)
    staged_config.write_text(json.dumps(config, indent=2) + "\n")
    shutil.copymode(staged_config, staged_weights)  # Else only we can read it.
    for staged in (staged_weights, staged_config):
        with staged.open("rb+") as file:
            os.fsync(file.fileno())
    os.replace(staged_weights, folder / layout.own_name(config))
    _sync(folder)
    current = folder / CONFIG_FILE
    # Under an unchanged config that rename was the switch, so nothing may fail after it.
    if not (current.exists() and current.read_bytes() == staged_config.read_bytes()):
        os.replace(staged_config, current)
        _sync(folder)


def _tidy(folder: Path, layout: Layout) -> None:
    """Clears what saves have left. The folder loads the same whichever of these steps fail."""
    for scratch in folder.glob(f"{_SCRATCH}*"):
        shutil.rmtree(scratch, ignore_errors=True)
    with suppress(OSError):
        config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else None
        for path in sorted(folder.glob(layout.pattern)):
            if config is None or path.name != layout.own_name(config):
                path.unlink()
            elif layout.final_name:
                os.replace(path, folder / layout.final_name)


def _sync(folder: Path) -> None:
    """Keeps renames in order through a power cut, on file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes saves take turns, so that none clears the files of another that is still running."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    path = folder / _LOCK
    while True:
        with path.open("a") as lock:
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_at(lock.fileno(), path):  # The last holder removed it while we waited.
                continue
            try:
                yield
                return
            finally:
                with suppress(OSError):
                    path.unlink()


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _failure(folder: Path, error: OSError | SafetensorError) -> OSError:
    """One line, under the system's error number, which safetensors gives only as text."""
    quoted = re.search(r"\(os error (\d+)\)", str(error))
    number = int(quoted[1]) if quoted else getattr(error, "errno", None)
    message = f"cannot save to {folder}, which keeps what it held"
    if number is None:
        return OSError(f"{message}: {error}")
    return OSError(number, f"{message}: {os.strerror(number)}")
