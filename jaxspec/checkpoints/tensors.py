"""The one reader of safetensors files. It holds one tensor at a time."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

FP8 = "F8_E4M3"
_FLOATS = ("F64", "F32", "F16", "BF16")


class Tensors:
    """The tensors in some files.

    Args:
        name: What messages call the checkpoint.
        paths: The files.
        index: The name of the file to read each tensor from, where several hold it.

    Attributes:
        copies: The files that hold each tensor, with the one that is read last.
        unread: The tensors that have not been read yet.
    """

    def __init__(
        self, name: str, paths: Sequence[Path], index: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.copies: dict[str, list[Path]] = {}
        self._versions = {path: _version(path) for path in paths}
        for path in paths:
            with self._open(path) as file:
                for key in file.keys():  # noqa: SIM118 (It is no dict.)
                    self.copies.setdefault(key, []).append(path)
        for key, shard in (index or {}).items():
            self.copies.get(key, []).sort(key=lambda path, shard=shard: path.name == shard)
        self.unread = set(self.copies)

    def __iter__(self) -> Iterator[str]:
        return iter(self.copies)

    def __contains__(self, key: str) -> bool:
        return key in self.copies

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        """The floating-point tensor `key`, which must have `shape`."""
        return self.read_as(_FLOATS, key, shape)

    def dtype(self, key: str) -> str:
        """The name that safetensors has for the dtype of `key`."""
        with self._open(self.copies[key][-1]) as file:
            return file.get_slice(key).get_dtype()

    def read_as(self, dtypes: Collection[str], key: str, shape: tuple[int, ...]) -> np.ndarray:
        """The tensor `key` as it is stored, which must be in one of `dtypes` and have `shape`."""
        if key not in self:
            raise ValueError(f"{self.name} lacks the tensor {key}, which its config calls for")
        self.unread.discard(key)
        # Opened for each tensor: a file that stayed mapped would stay in memory as it was read.
        with self._open(path := self.copies[key][-1]) as file:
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
            return (
                _read_fp8(path, key, shape) if header.get_dtype() == FP8 else file.get_tensor(key)
            )

    def check_all_read(self) -> None:
        """Raises if a tensor is left over, as the function may depend on it."""
        if self.unread:
            raise ValueError(
                f"{self.name} has {len(self.unread)} tensor(s) that its config has no place for, "
                f"such as {min(self.unread)}"
            )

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


def _read_fp8(path: Path, key: str, shape: tuple[int, ...]) -> np.ndarray:
    """safetensors has checked the file, but gives 8-bit floats only to PyTorch."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        stored = np.fromfile(
            file, np.uint8, math.prod(shape), offset=header[key]["data_offsets"][0]
        )
    return stored.view(jnp.float8_e4m3fn).reshape(shape)


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
