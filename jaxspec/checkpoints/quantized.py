"""Reads quantised tensors: published FP8 and MXFP4, and those that `save_model` writes."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.tensors import E8M0, FLOATS, FP8, OpenTensors, StoredWeight, Tensors
from jaxspec.core.types import JsonObject
from jaxspec.ops.layers.quantized import MXFP4_GROUP

Block: TypeAlias = tuple[int | None, int | None]
"""The outputs and the inputs that share a scale. None is all of them."""

_TENSOR, _ROW, _USUAL_BLOCK = (None, None), (1, None), (128, 128)
# Other engines round activations and the cache to FP8 by these scales. Here they stay wider.
_UNUSED_SCALE = re.compile(r".*[._](input|activation|output|k|v|q|kv)_scale")
_SAVED_DTYPES = {"int8": "I8", "fp8": FP8, "mxfp4": "U8"}


def tensor_reader(settings: ConfigReader) -> OpenTensors:
    """The kind of `Tensors` that the config's `quantization_config` calls for."""
    stated = settings.section("quantization_config")
    if not stated.stated:
        return Tensors
    method = stated.get("quant_method")
    if method == "mxfp4":
        return _Mxfp4
    if method not in ("fp8", "compressed-tensors"):
        raise ValueError(
            "quantised checkpoints are not supported, but for fp8, compressed-tensors in FP8, and "
            f"mxfp4; quantization_config.quant_method is {method!r}"
        )
    blocks = _fp8_blocks(stated) if method == "fp8" else _compressed_blocks(stated)
    return functools.partial(_Fp8, blocks=blocks)


def _fp8_blocks(stated: ConfigReader) -> list[Block]:
    stated.choice("expert_dtype", ["fp8"], "fp8")
    if "weight_block_size" not in stated.stated:  # transformers then means blocks, and vLLM none.
        return [_USUAL_BLOCK, _TENSOR]
    is_by_tensor = stated.get("weight_block_size") is None
    return [_TENSOR if is_by_tensor else _block(stated, "weight_block_size")]


def _compressed_blocks(stated: ConfigReader) -> list[Block]:
    if stated.get("transform_config"):
        raise stated.refusal("transform_config", "empty, as rotated weights are not supported")
    groups, blocks = stated.section("config_groups"), []
    for name in groups.stated:
        weights = groups.section(name).section("weights")
        for key, implemented in {"type": "float", "num_bits": 8, "symmetric": True}.items():
            if weights.get(key) != implemented:
                raise weights.refusal(key, f"{implemented!r}, as only FP8 weights are supported")
        strategy = weights.choice("strategy", ["tensor", "channel", "block"])
        plain = {"tensor": _TENSOR, "channel": _ROW}
        blocks.append(plain.get(strategy) or _block(weights, "block_structure"))
    if not blocks:
        raise stated.refusal("config_groups", "an object with at least one group")
    return blocks


def _block(stated: ConfigReader, key: str) -> Block:
    match stated.get(key):
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise stated.refusal(key, "two positive integers")


class _Fp8(Tensors):
    """Matrices of 8-bit floats, each scaled by one of `blocks`. The last blocks may be partial."""

    def __init__(
        self,
        name: str,
        paths: Sequence[Path],
        index: Mapping[str, str] | None,
        blocks: Sequence[Block],
    ) -> None:
        super().__init__(name, paths, index)
        self._blocks = blocks
        self.unread -= set(filter(_UNUSED_SCALE.fullmatch, self))

    def read_quantized(self, key: str, shape: tuple[int, ...], axis: int) -> StoredWeight | None:
        is_last = axis == len(shape) - 1
        if len(shape) < 2 or not is_last or key not in self or self.dtype(key) != FP8:
            return None
        name = f"{key}_scale" if f"{key}_scale" in self else f"{key}_scale_inv"
        stored = self.shape(name)
        *experts, outputs, inputs = shape
        grids = {}
        for rows, group in self._blocks:
            rows = rows or outputs
            grids[*experts, -(-outputs // rows), -(-inputs // (group or inputs))] = rows, group
        grid = next((x for x in grids if _squeezed(x) == _squeezed(stored)), None)
        if grid is None:
            raise ValueError(
                f"{name} of {self.name} must have shape {' or '.join(map(str, grids))} to fit its "
                f"config; got {stored}"
            )
        scales = self.read_as([*FLOATS, E8M0, "U8"], name, stored)
        if scales.dtype == np.uint8:  # Some tools store ue8m0 as bytes.
            scales = scales.view(jnp.float8_e8m0fnu)
        rows, group = grids[grid]
        by_output = scales.astype(np.float32).reshape(grid).take(np.arange(outputs) // rows, -2)
        return StoredWeight(self.read_as([FP8], key, shape), by_output, group)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class _Mxfp4(Tensors):
    """gpt-oss's experts: 4-bit floats, with a power of two for each run of 32 inputs."""

    def read_quantized(self, key: str, shape: tuple[int, ...], axis: int) -> StoredWeight | None:
        if f"{key}_blocks" not in self or len(shape) != 3 or axis != 1:
            return None
        count, inputs, outputs = shape
        groups = (count, outputs, -(-inputs // MXFP4_GROUP))
        blocks = self.read_as(["U8"], f"{key}_blocks", (*groups, MXFP4_GROUP // 2))
        exponents = self.read_as(["U8"], f"{key}_scales", groups)
        values = blocks.reshape(count, outputs, -1)[..., : inputs // 2]
        return StoredWeight(values, exponents, MXFP4_GROUP)


class SavedTensors(Tensors):
    """What `save_model` wrote. `formats` has each quantised weight's `format_of`."""

    def __init__(
        self,
        name: str,
        paths: Sequence[Path],
        index: Mapping[str, str] | None,
        formats: ConfigReader,
    ) -> None:
        super().__init__(name, paths, index)
        self._formats = formats
        if formats.stated:  # Scales and adapters, in float32, may outnumber the other floats.
            self.main_dtype = FLOATS.get(self.dtype("norm.weight"), self.main_dtype)

    def read_quantized(self, key: str, shape: tuple[int, ...], axis: int) -> StoredWeight | None:
        if key not in self._formats.stated:
            return None
        stated, (*rows, inputs) = self._formats.section(key), shape
        kind = stated.choice("format", _SAVED_DTYPES)
        is_mxfp4, group = kind == "mxfp4", stated.count("group", 0) or None
        columns, groups = inputs // (1 + is_mxfp4), -(-inputs // (group or inputs))
        values = self.read_as([_SAVED_DTYPES[kind]], f"{key}.values", (*rows, columns))
        scales = self.read_as(["U8" if is_mxfp4 else "F32"], f"{key}.scales", (*rows, groups))
        return StoredWeight(values, scales, group)


def format_of(values: np.dtype, group: int | None) -> JsonObject:
    """How `save_model` describes a weight whose values have this dtype."""
    kind = {"int8": "int8", "float8_e4m3fn": "fp8", "uint8": "mxfp4"}[values.name]
    return {"format": kind, "group": group}
