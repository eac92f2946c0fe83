"""Finds a checkpoint's safetensors files, and reads one tensor at a time."""

import glob
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxspec.checkpoints.checkpoint import INDEX_FILE, WEIGHTS_FILE, CheckpointSource, read_json
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.weights import widened_on_host
from jaxspec.ops.layers.quantized import Quantized

FP8, E8M0 = "F8_E4M3", "F8_E8M0"
_NARROW_FLOATS = {FP8: jnp.float8_e4m3fn, E8M0: jnp.float8_e8m0fnu}
FLOATS = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
"""safetensors' names for floats, and the dtype that a model would hold each in."""
HEAD = "lm_head.weight"
_ROOT = re.compile(r"(base_model\.model\.)?((model|language_model|transformer)\.)*")
_INDEX_SUFFIX = ".safetensors.index.json"


class StoredWeight(NamedTuple):
    """The parts of a `Quantized` weight, on the host."""

    values: np.ndarray
    scales: np.ndarray
    group: int | None

    def widen(self) -> np.ndarray:
        """The weight, in a dtype that holds it exactly."""
        dtype = jnp.dtype("bfloat16" if self.values.dtype == np.uint8 else "float32")
        values, scales = jax.device_put(self[:2])
        return widened_on_host(Quantized(values, scales, dtype, self.group))


class Tensors:
    """The tensors in some files.

    Args:
        name: What messages call the checkpoint.
        paths: The files.
        index: The name of the file to read each tensor from, where several hold it.

    Attributes:
        copies: The files that hold each tensor. The last of them is the one that is read.
        unread: The tensors that have not been read yet.
        main_dtype: The one that holds most of the numbers that are not quantised.
    """

    def __init__(
        self, name: str, paths: Sequence[Path], index: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.copies: dict[str, list[Path]] = {}
        self._versions = {path: _version(path) for path in paths}
        numbers: Counter[str] = Counter()
        for path in paths:
            with self._open(path) as file:
                for key in file.keys():  # noqa: SIM118 (It is no dict.)
                    self.copies.setdefault(key, []).append(path)
                    header = file.get_slice(key)
                    numbers[header.get_dtype()] += math.prod(header.get_shape())
        self.main_dtype = FLOATS[max(FLOATS, key=numbers.__getitem__)]
        for key, shard in (index or {}).items():
            self.copies.get(key, []).sort(key=lambda path, shard=shard: path.name == shard)
        self.unread = set(self.copies)

    def __iter__(self) -> Iterator[str]:
        return iter(self.copies)

    def __contains__(self, key: str) -> bool:
        return key in self.copies

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        """The floating-point tensor `key`, which must have `shape`. A quantised one is widened."""
        for axis in reversed(range(1, len(shape))):
            if stored := self.read_quantized(key, shape, axis):
                return np.moveaxis(stored.widen(), -1, axis)
        return self.read_as(FLOATS, key, shape)

    def read_quantized(self, key: str, shape: tuple[int, ...], axis: int) -> StoredWeight | None:
        """The tensor `key` with its `axis` last, if it is quantised with that as its inputs."""
        return None

    def holds(self, key: str) -> bool:
        """Whether `key` can be read, be it quantised under other names."""
        return key in self or f"{key}_blocks" in self

    def is_plain(self, key: str) -> bool:
        """Whether `key` is stored as floats that are not quantised."""
        return key in self and self.dtype(key) in FLOATS

    def read_rest(self, widened: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
        """The unread tensors as they are stored, but those in FP8 in the dtype `widened`."""
        for key in sorted(self.unread):  # A tensor comes before its scales, which it then reads.
            if key in self.unread:
                shape, dtype = self.shape(key), self.dtype(key)
                if dtype == FP8:
                    yield key, self.read(key, shape).astype(widened)
                else:
                    yield key, self.read_as([dtype], key, shape)

    def dtype(self, key: str) -> str:
        """The name that safetensors has for the dtype of `key`."""
        with self._open(self._path(key)) as file:
            return file.get_slice(key).get_dtype()

    def shape(self, key: str) -> tuple[int, ...]:
        """The shape of `key`."""
        with self._open(self._path(key)) as file:
            return tuple(file.get_slice(key).get_shape())

    def read_as(self, dtypes: Collection[str], key: str, shape: tuple[int, ...]) -> np.ndarray:
        """The tensor `key` as it is stored, which must be in one of `dtypes` and have `shape`."""
        self.unread.discard(key)
        # Opened for each tensor: a file that stayed mapped would stay in memory as it was read.
        with self._open(path := self._path(key)) as file:
            header = file.get_slice(key)
            if header.get_dtype() not in dtypes:
                raise ValueError(
                    f"{key} of {self.name} must be one of {', '.join(dtypes)}; got "
                    f"{header.get_dtype()}. Quantised tensors need a quantization_config, of fp8 "
                    "or mxfp4"
                )
            if tuple(header.get_shape()) != shape:
                raise ValueError(
                    f"{key} of {self.name} must have shape {shape} to fit its config; "
                    f"got {tuple(header.get_shape())}"
                )
            if narrow := _NARROW_FLOATS.get(header.get_dtype()):
                return _read_bytes(path, key, math.prod(shape)).view(narrow).reshape(shape)
            return file.get_tensor(key)

    def check_all_read(self) -> None:
        """Raises if a tensor is left over, as the model's output may depend on it."""
        if self.unread:
            raise ValueError(
                f"{self.name} has {len(self.unread)} tensor(s) that its config has no place for, "
                f"such as {min(self.unread)}"
            )

    def _path(self, key: str) -> Path:
        if key not in self:
            raise ValueError(f"{self.name} lacks the tensor {key}, which its config calls for")
        return self.copies[key][-1]

    @contextmanager
    def _open(self, path: Path) -> Iterator[safe_open]:
        try:
            with safe_open(path, framework="numpy") as file:
                if _version(path) != self._versions[path]:
                    raise OSError(f"{path} was replaced while it was being read; load it again")
                yield file
        except SafetensorError as error:
            raise ValueError(
                f"cannot read {path}, which may be damaged or partial: {error}"
            ) from error


def _read_bytes(path: Path, key: str, count: int) -> np.ndarray:
    """safetensors has checked the file, but gives 8-bit floats only to PyTorch."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return np.fromfile(file, np.uint8, count, offset=header[key]["data_offsets"][0])


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


OpenTensors: TypeAlias = Callable[[str, Sequence[Path], Mapping[str, str] | None], Tensors]


class BareNames:
    """Tensors by their names within the language model, such as `layers.0.mlp.up_proj.weight`.

    The files put a prefix before those, which depends on the class that was saved.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._stored = {_bare(key): key for key in tensors}
        roots = Counter(key.removesuffix(bare) for bare, key in self._stored.items())
        self._root = max(roots, key=roots.__getitem__, default="")

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __contains__(self, key: str) -> bool:
        return key in self._stored

    def stored(self, key: str) -> str:
        """The name that `key` has in the files, or would have."""
        return self._stored.get(key, key if key == HEAD else self._root + key)

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        return self._tensors.read(self.stored(key), shape)

    def read_quantized(self, key: str, shape: tuple[int, ...], axis: int) -> StoredWeight | None:
        return self._tensors.read_quantized(self.stored(key), shape, axis)

    def rename(self, old: str, new: str) -> None:
        """Replaces the prefix `old` of any name with `new`."""
        self._stored = {re.sub(f"^{re.escape(old)}", new, k): v for k, v in self._stored.items()}

    def share(self, *keys: str) -> None:
        """Makes all of `keys` read the one of them that is stored."""
        for key in filter(self.__contains__, keys):
            self._stored |= dict.fromkeys(keys, self._stored[key])

    def ignore(self, pattern: str) -> None:
        """Counts the tensors whose names match `pattern` as read."""
        unread = self._tensors.unread
        self._tensors.unread = {key for key in unread if not re.fullmatch(pattern, _bare(key))}

    def check_all_read(self) -> None:
        """Raises if a tensor is left over."""
        self._tensors.check_all_read()


def _bare(key: str) -> str:
    return _ROOT.sub("", key, count=1)


def weight_files(settings: ConfigReader) -> tuple[str, ...]:
    """The files to look for. The first that exists holds the weights, or is their index."""
    stated = settings.get("transformers_weights")
    if stated is None:
        return WEIGHTS_FILE, INDEX_FILE
    if not (_is_file_name(stated) and stated.endswith((".safetensors", _INDEX_SUFFIX))):
        raise settings.refusal("transformers_weights", "a safetensors file or index beside it")
    return (stated,)


def find_tensors(
    source: CheckpointSource,
    files: Sequence[str],
    warnings: list[str],
    reader: OpenTensors,
    conversion: str = "transformers' save_pretrained converts those",
) -> Tensors:
    """Fetches and opens the first of `files` that exists, which is how transformers chooses.

    Args:
        source: The checkpoint.
        files: From `weight_files`.
        warnings: Collects what the user should be warned of.
        reader: Opens the files.
        conversion: What to advise if there are no safetensors.
    """
    # Fetched one at a time, so that a stale index beside the weights is never downloaded.
    paths = (source.fetch([glob.escape(file)]) / file for file in files)
    path = next(filter(Path.is_file, paths), None)
    if path is None:
        advice = f". Only safetensors are read, never pickles (.bin, .pt) or GGUF; {conversion}"
        raise source.lacks(" or ".join(files), advice)
    if path.name.endswith(_INDEX_SUFFIX):
        return _open_shards(source, path, warnings, reader)
    if path.name == WEIGHTS_FILE and any(path.parent.glob("model-*-of-*.safetensors")):
        warnings.append(f"it has both {WEIGHTS_FILE} and shards; {WEIGHTS_FILE} is used")
    return reader(str(source.name), [path], None)


def _open_shards(
    source: CheckpointSource, path: Path, warnings: list[str], reader: OpenTensors
) -> Tensors:
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index:
        raise ValueError(f"{path} must have a weight_map that is an object, and not empty")
    for key, shard in index.items():
        if not _is_file_name(shard):
            raise ValueError(f"{path} must name files beside it, and does not for {key}")
    shards = sorted(set(index.values()))
    folder = source.fetch([glob.escape(shard) for shard in shards])
    for shard in shards:
        if not (folder / shard).is_file():
            raise source.lacks(f"{shard}, which {path.name} names")
    tensors = reader(str(source.name), [folder / shard for shard in shards], index)
    listed = {(key, folder / shard) for key, shard in index.items()}
    held = {(key, copy) for key, copies in tensors.copies.items() for copy in copies}
    if disputed := {key for key, _ in listed ^ held}:
        warnings.append(
            f"{path.name} and the shards disagree on where {len(disputed)} tensor(s) are, such as "
            f"{min(disputed)}; each is read from a shard that has it, the listed one first"
        )
    tensors.unread &= index.keys()  # The rest have just been reported.
    return tensors


def _is_file_name(value: object) -> bool:
    return isinstance(value, str) and Path(value).name == value
