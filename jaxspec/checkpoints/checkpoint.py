"""Finds a checkpoint's files, in a folder or on the hub, and reads its JSON."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from jaxspec.core.checks import import_extra, static_int
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import JsonObject, PathLike

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
ADAPTER_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MODEL_TYPE = "jaxspec"
"""The `model_type` of the checkpoints that `save_model` writes."""
HEAD_TYPES = ("jaxspec-medusa", "jaxspec-recurrent")
"""The `model_type`s of the checkpoints that `save_heads` writes."""
OWN_SECTION = "jaxspec"
"""The section of the config that marks a network that `save_drafter` wrote."""

_SECONDS_BEFORE_CACHE = 10
_PARALLEL_DOWNLOADS = 8


class CheckpointSource:
    """Where a checkpoint's files come from: a folder, or one commit of a hub repository.

    The hub is asked once which commit `revision` means, so that no two files come from different
    commits. If it does not answer, the cached commit is used.

    Attributes:
        name: The folder or the hub name, for messages.
        commit: The hub's commit, or None for a folder.
        folder: Holds the configs from the start, and other files once they have been fetched.
    """

    def __init__(
        self, name: PathLike, revision: str | None = None, progress: bool | None = False
    ) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"name must be a folder or a hub name; got {type(name).__name__}")
        if not isinstance(revision, str | None):
            raise TypeError(f"revision must be a string or None; got {type(revision).__name__}")
        self.name, self.folder, self._progress = name, Path(name).expanduser(), progress
        self.commit: str | None = None
        self._hub_files: list[str] = []
        self._hub_failure: str | None = None
        if name and self.folder.is_dir():
            if revision is not None:
                raise ValueError(
                    f"revision needs a hub name; got {revision!r} for the folder {name}"
                )
            return
        if self.folder.is_file():
            raise ValueError(
                f"name must be a checkpoint's folder or a hub name; got the file {name}"
            )
        if not (isinstance(name, str) and name[:1].isalnum() and name.count("/") <= 1):
            raise FileNotFoundError(
                f"name must be a folder or a hub name; {str(name)!r} is neither"
            )
        self._hub = import_extra("huggingface_hub", f"{name} is not a folder, and reading the hub")
        self._choose_commit(name, revision or "main")

    def fetch(self, patterns: Sequence[str]) -> Path:
        """Downloads the files that match, and returns `folder`. A `*` matches no slash."""
        self._download(patterns, self._progress)
        return self.folder

    def lacks(self, what: str, advice: str = "") -> FileNotFoundError:
        """The error for a file that `fetch` did not bring."""
        if self._hub_failure is None:
            return FileNotFoundError(f"{self.name} lacks {what}{advice}")
        return FileNotFoundError(
            f"the cached copy of {self.name} lacks {what}, and the hub could not be asked for it: "
            f"{self._hub_failure}"
        )

    def _choose_commit(self, name: str, revision: str) -> None:
        from huggingface_hub import constants

        # `snapshot_download` would do this, but it asks the hub without a timeout.
        cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        ref = cache / "refs" / revision
        cached = ref.read_text().strip() if ref.is_file() else revision
        is_cached = bool(cached) and (cache / "snapshots" / cached).is_dir()
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        timeout = min(timeout, _SECONDS_BEFORE_CACHE) if is_cached else timeout
        try:
            info = self._hub.HfApi().model_info(name, revision=revision, timeout=timeout)
            commit, self._hub_files = info.sha, [file.rfilename for file in info.siblings]
        except Exception as error:  # The hub's own errors, and those of its HTTP client.
            if not is_cached:
                raise self._not_fetched(error) from error
            commit, self._hub_failure = cached, _one_line(error)
        self.commit, self.folder = commit, cache / "snapshots" / commit
        self._download((CONFIG_FILE, GENERATION_FILE, ADAPTER_FILE), progress=False)
        if commit != cached:  # Downloads by commit do not record which one the revision means.
            with suppress(OSError):
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)

    def _download(self, patterns: Sequence[str], progress: bool | None) -> None:
        def matches(file: str) -> bool:
            return any(file.count("/") == p.count("/") and fnmatchcase(file, p) for p in patterns)

        def download(file: str) -> None:
            bar = progress_bar(progress)
            self._hub.hf_hub_download(self.name, file, revision=self.commit, tqdm_class=bar)

        try:
            with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                list(pool.map(download, filter(matches, self._hub_files)))
        except Exception as error:
            raise self._not_fetched(error) from error

    def _not_fetched(self, error: Exception) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self.name} is not a folder, and could not be fetched from the hub: "
            f"{_one_line(error)}"
        )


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


def read_optional_json(path: Path) -> JsonObject:
    """The JSON object in a file, or an empty one if there is no such file."""
    return read_json(path) if path.is_file() else {}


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


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
