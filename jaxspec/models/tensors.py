"""Reads a checkpoint's safetensors files, one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jaxspec.models.checkpoint import INDEX_FILE, WEIGHTS_FILE, read_json

_FLOATS = ("F64", "F32", "F16", "BF16")


class Tensors:
    """The tensors of a folder, in one file or in the shards that its index names."""

    def __init__(self, folder: Path, name: str) -> None:
        self._name = name
        if (folder / WEIGHTS_FILE).is_file():
            with _open(folder / WEIGHTS_FILE) as file:
                self._files = dict.fromkeys(file.keys(), folder / WEIGHTS_FILE)
        elif (folder / INDEX_FILE).is_file():
            self._files = {key: folder / shard for key, shard in shard_index(folder).items()}
        else:
            raise FileNotFoundError(
                f"{name} has neither {WEIGHTS_FILE} nor {INDEX_FILE}. Only safetensors are read, "
                "never pickles (.bin, .pt) or GGUF; transformers' save_pretrained converts those"
            )
        for path in sorted(set(self._files.values())):
            if not path.is_file():
                raise FileNotFoundError(f"{name} lacks {path.name}, which {INDEX_FILE} names")
        self.unread = set(self._files)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        """The floating-point tensor `key`, which must have `shape`."""
        if key not in self._files:
            raise ValueError(f"{self._name} lacks the tensor {key}, which its config calls for")
        self.unread.discard(key)
        # Opened for each tensor: a file that stayed mapped would stay in memory as it was read.
        with _open(self._files[key]) as file:
            header = file.get_slice(key)
            if header.get_dtype() not in _FLOATS:
                raise ValueError(
                    f"{key} of {self._name} must be one of {', '.join(_FLOATS)}; got "
                    f"{header.get_dtype()}. Quantised checkpoints are not supported"
                )
            if tuple(header.get_shape()) != shape:
                raise ValueError(
                    f"{key} of {self._name} must have shape {shape} to fit its config; "
                    f"got {tuple(header.get_shape())}"
                )
            return file.get_tensor(key)


def shard_index(folder: Path) -> dict[str, str]:
    """The file that holds each tensor of a sharded checkpoint."""
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ValueError(f"{folder / INDEX_FILE} must have a weight_map; got {shards!r}")
    for shard in shards.values():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ValueError(f"{folder / INDEX_FILE} must name files beside it; got {shard!r}")
    return shards


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"cannot read {path}, which may be damaged or partial: {error}") from error
