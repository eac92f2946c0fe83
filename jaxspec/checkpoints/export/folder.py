"""Writes the files of an export, all or nothing."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.numpy import save_file

from jaxspec.checkpoints.checkpoint import ADAPTER_FILE, CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE
from jaxspec.checkpoints.writing import LOCK, SCRATCH, failure, sync
from jaxspec.core.types import JsonObject

# What a checkpoint has beside its config and weights. Its code is never among them.
COMPANIONS = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model*", "tekken.json", "vocab.json"),
    *("merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    *("additional_chat_templates/*.jinja", "*processor_config.json", "generation_config.json"),
    *("LICENSE*", "NOTICE*"),
)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A place to write files, which move to the new or empty `folder` if nothing fails."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / SCRATCH
    _check_empty(folder)
    with FileLock(folder / LOCK):
        try:
            _check_empty(folder)  # Another export may have had its turn.
            shutil.rmtree(scratch, ignore_errors=True)  # What a killed export left.
            scratch.mkdir()
            try:
                yield scratch
                _move_in(scratch, folder)
            except (OSError, SafetensorError) as error:
                raise failure(folder, error) from error
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
        finally:
            with suppress(OSError):
                (folder / LOCK).unlink()


def _check_empty(folder: Path) -> None:
    if held := {path.name for path in folder.iterdir()} - {SCRATCH, LOCK}:
        raise FileExistsError(f"folder must be new or empty; {folder} holds {min(held)}")


def _move_in(scratch: Path, folder: Path) -> None:
    """The config moves last, as nothing reads a folder without one."""
    for path in scratch.rglob("*"):
        sync(path)
    names = sorted(os.listdir(scratch), key=lambda name: name in (CONFIG_FILE, ADAPTER_FILE))
    try:
        for name in names:
            os.replace(scratch / name, folder / name)
            sync(folder)
    except BaseException:
        for name in reversed(names):
            with suppress(OSError):
                os.replace(folder / name, scratch / name)
        raise


def write_json(path: Path, content: JsonObject) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    """One safetensors file, marked as PyTorch's, and as readable as any other new file."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)


def write_shards(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], limit: int) -> None:
    """Writes files of at most `limit` bytes, or of one tensor, holding one file at a time."""
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    size = total = 0

    def flush() -> None:
        write_tensors(folder / str(len(shards)), held)
        shards.append([*held])
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            flush()
            size = 0
        held[name], size, total = tensor, size + tensor.nbytes, total + tensor.nbytes
    flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / WEIGHTS_FILE)
        return
    files = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": files})


def copy_companions(source: Path, folder: Path) -> bool:
    """Copies the tokenizer, chat templates, generation config and licence; tells if any exists."""
    paths = [path for pattern in COMPANIONS for path in source.glob(pattern) if path.is_file()]
    for path in paths:
        copy = folder / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    return bool(paths)
