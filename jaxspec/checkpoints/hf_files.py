"""Chooses the files that hold a checkpoint's weights, in the order that transformers does."""

import glob
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxspec.checkpoints.checkpoint import INDEX_FILE, WEIGHTS_FILE, read_json
from jaxspec.checkpoints.quantised import OpenTensors
from jaxspec.checkpoints.settings import Settings
from jaxspec.checkpoints.tensors import Tensors

_INDEX_SUFFIX = ".safetensors.index.json"


def weight_files(settings: Settings) -> tuple[str, ...]:
    """The files to look for. The first that exists holds the weights, or is their index."""
    stated = settings.get("transformers_weights")
    if stated is None:
        return WEIGHTS_FILE, INDEX_FILE
    if not (_is_file_name(stated) and stated.endswith((".safetensors", _INDEX_SUFFIX))):
        raise settings.refusal("transformers_weights", "a safetensors file or index beside it")
    return (stated,)


def find_tensors(
    name: str,
    files: Sequence[str],
    fetch: Callable[[list[str]], Path],
    doubts: list[str],
    reader: OpenTensors,
    conversion: str = "transformers' save_pretrained converts those",
) -> Tensors:
    """The tensors of the first of `files` that exists.

    Args:
        name: What messages call the checkpoint.
        files: From `weight_files`.
        fetch: Gives a folder with those of the checkpoint's files that match some patterns.
        doubts: Collects what the user should be warned of.
        reader: Opens the files.
        conversion: What to advise if there are no safetensors.
    """
    # One at a time, so that a stale index is neither followed nor missed from an offline cache.
    path = next(filter(Path.is_file, (fetch([glob.escape(file)]) / file for file in files)), None)
    if path is None:
        raise FileNotFoundError(
            f"{name} has no {' or '.join(files)}. Only safetensors are read, never pickles "
            f"(.bin, .pt) or GGUF; {conversion}"
        )
    if path.name.endswith(_INDEX_SUFFIX):
        return _sharded(name, path, fetch, doubts, reader)
    if path.name == WEIGHTS_FILE and any(path.parent.glob("model-*-of-*.safetensors")):
        doubts.append(f"it has both {WEIGHTS_FILE} and shards; {WEIGHTS_FILE} is used")
    return reader(name, [path], None)


def _sharded(
    name: str,
    path: Path,
    fetch: Callable[[list[str]], Path],
    doubts: list[str],
    reader: OpenTensors,
) -> Tensors:
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise ValueError(f"{path} must have a weight_map that is an object, and not empty")
    for key, shard in index.items():
        if not _is_file_name(shard):
            raise ValueError(f"{path} must name files beside it, and does not for {key}")
    shards = sorted(set(index.values()))
    folder = fetch([glob.escape(shard) for shard in shards])
    for shard in shards:
        if not (folder / shard).is_file():
            raise FileNotFoundError(f"{name} lacks {shard}, which {path.name} names")
    tensors = reader(name, [folder / shard for shard in shards], index)
    listed = {(key, folder / shard) for key, shard in index.items()}
    held = {(key, copy) for key, copies in tensors.copies.items() for copy in copies}
    if disputed := {key for key, _ in listed ^ held}:
        doubts.append(
            f"{path.name} and the shards disagree on where {len(disputed)} tensor(s) are, such as "
            f"{min(disputed)}; each is read from a shard that has it, the listed one first"
        )
    tensors.unread &= index.keys()  # The rest have just been reported.
    return tensors


def _is_file_name(value: object) -> bool:
    return isinstance(value, str) and Path(value).name == value
