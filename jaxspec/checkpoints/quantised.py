"""Widens the quantised tensors of FP8 and MXFP4 checkpoints as they are read."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxspec.checkpoints.settings import Settings
from jaxspec.checkpoints.tensors import FP8, Tensors

OpenTensors: TypeAlias = Callable[[str, Sequence[Path], Mapping[str, str] | None], Tensors]

_MXFP4_GROUP = 32
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_NIBBLES = np.concatenate([_E2M1, -_E2M1])
# The two numbers in each byte, the low half first.
_BYTES = np.stack([np.tile(_NIBBLES, 16), np.repeat(_NIBBLES, 16)], axis=1)


def tensor_reader(settings: Settings) -> OpenTensors:
    """What reads the tensors that `quantization_config` describes."""
    quantisation = settings.section("quantization_config")
    if not quantisation.stated:
        return Tensors
    method, block = (
        quantisation.get("quant_method"),
        quantisation.get("weight_block_size", [128] * 2),
    )
    if method == "mxfp4":
        return _Mxfp4
    if method != "fp8":
        raise ValueError(
            "quantised checkpoints are not supported, but for fp8 with block scales and mxfp4; "
            f"quantization_config.quant_method is {method!r}"
        )
    if not (isinstance(block, list) and len(block) == 2 and all(map(_is_size, block))):
        raise quantisation.refusal("weight_block_size", "two positive integers")
    for key, implemented in {"activation_scheme": "dynamic", "expert_dtype": "fp8"}.items():
        quantisation.choice(key, [implemented], implemented)
    return functools.partial(_BlockFp8, block=(block[0], block[1]))


class _BlockFp8(Tensors):
    """Matrices of 8-bit floats, with a scale for each block. The last blocks may be partial."""

    def __init__(
        self,
        name: str,
        paths: Sequence[Path],
        index: Mapping[str, str] | None,
        block: tuple[int, int],
    ) -> None:
        super().__init__(name, paths, index)
        self._block = block

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) < 2 or key not in self or self.dtype(key) != FP8:
            return super().read(key, shape)
        rows, columns = (
            np.arange(n) // size for n, size in zip(shape[-2:], self._block, strict=True)
        )
        grid = (*shape[:-2], int(rows[-1]) + 1, int(columns[-1]) + 1)
        scales = super().read(f"{key}_scale_inv", grid).astype(np.float32)
        widened = self.read_as([FP8], key, shape).astype(np.float32)
        widened *= scales.take(columns, axis=-1).take(rows, axis=-2)
        return widened


class _Mxfp4(Tensors):
    """gpt-oss's experts: 4-bit floats, with a power of two for each run of 32 inputs."""

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        if f"{key}_blocks" not in self or len(shape) != 3:
            return super().read(key, shape)
        count, inputs, outputs = shape
        groups = (count, outputs, -(-inputs // _MXFP4_GROUP))
        blocks = self.read_as(["U8"], f"{key}_blocks", (*groups, _MXFP4_GROUP // 2))
        exponents = self.read_as(["U8"], f"{key}_scales", groups).astype(np.int32) - 127
        widened = np.empty((count, outputs, inputs), jnp.bfloat16)  # It holds them all exactly.
        for expert in range(count):
            values = np.ldexp(_BYTES[blocks[expert]], exponents[expert, ..., None, None])
            widened[expert] = values.reshape(outputs, -1)[:, :inputs]
        return widened.swapaxes(1, 2)


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0
