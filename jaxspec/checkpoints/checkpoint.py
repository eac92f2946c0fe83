"""Finds a checkpoint's files, in a folder or on the hub, and reads its JSON."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from jaxspec.core.checks import import_extra, static_int
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import JsonObject, PathLike

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MODEL_TYPE = "jaxspec"
"""The `model_type` of the checkpoints that `save_model` writes."""


def find_checkpoint(
    name: PathLike, revision: str | None, patterns: Sequence[str], progress: bool | None = False
) -> Path:
    """The folder `name`, or a folder with the hub model's top-level files that match."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name must be a folder or a hub name; got {type(name).__name__}")
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.is_file():
        raise ValueError(f"name must be a checkpoint's folder or a hub name; got the file {name}")
    if not _may_be_hub_name(name):
        raise FileNotFoundError(f"name must be a folder or a hub name; {str(name)!r} is neither")
    hub = import_extra("huggingface_hub", f"{name} is not a folder, and reading the hub")
    try:
        return Path(
            hub.snapshot_download(
                name,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=["*/*"],
                tqdm_class=progress_bar(progress),
            )
        )
    except Exception as error:  # The hub's own errors, and those of whichever HTTP client it uses.
        reason = " ".join(str(error).split())
        raise FileNotFoundError(
            f"{name} is not a folder, and could not be fetched from the hub: {reason}"
        ) from error


def read_json(path: Path) -> JsonObject:
    """The JSON object in a file, in any Unicode encoding."""
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}")
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply to be read") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; got {type(content).__name__}")
    return content


@contextmanager
def reading_config(name: PathLike) -> Iterator[None]:
    """Turns whatever a config's values raise into one error that names the checkpoint."""
    try:
        yield
    except (KeyError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the config of {name} cannot be used: {reason!s:.500}") from error


def check_format_version(version: object, newest: int) -> None:
    """Raises if a config comes from a later release, whose format this one cannot know."""
    if static_int("format_version", version, 1) > newest:
        raise ValueError(
            f"format_version is {version}, and this release reads up to {newest}; "
            "upgrade jaxspec-decoding"
        )


def _may_be_hub_name(name: PathLike) -> bool:
    return isinstance(name, str) and name[:1].isalnum() and name.count("/") <= 1
