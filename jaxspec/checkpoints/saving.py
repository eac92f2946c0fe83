"""jaxspec's own format for models: safetensors beside a versioned JSON config."""

import dataclasses
import hashlib
import json
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from jaxspec.checkpoints.checkpoint import (
    CONFIG_FILE,
    HEAD_TYPES,
    INDEX_FILE,
    MODEL_TYPE,
    OWN_SECTION,
    WEIGHTS_FILE,
    check_format_version,
    read_optional_json,
)
from jaxspec.checkpoints.quantized import format_of
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.tensors import Tensors
from jaxspec.checkpoints.weights import as_dtype, cast, named_weights
from jaxspec.checkpoints.writing import FileLayout, write_checkpoint
from jaxspec.core.checks import static_int
from jaxspec.core.types import JsonObject, JsonValue, PathLike
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig, DeltaNetConfig, ExpertsConfig
from jaxspec.models.network.lora import Factors, LoRA, adapters_of, projections_of
from jaxspec.models.network.quantized import QuantizedWeight, RoundedWeight, is_quantized
from jaxspec.models.network.transformer import Transformer

FORMAT_VERSION = 4
# A model gets the oldest version that can hold it, so that earlier releases may still read it.
_PLAIN_VERSION, _ADAPTERS_VERSION = 2, 3
QUANTIZED_SECTION, TRAINABLE_KEY = "quantized", "rounds_to_int8"
_ADAPTER_SECTION = "adapters"
DRAFTER_SECTION = "drafter"
"""The section in which `save_drafter` adds a drafter's sizes to a model's or heads' config."""
_PER_LAYER = ("mixers", "mlps")
_PARTS = {"attention": AttentionConfig, "delta_net": DeltaNetConfig, "experts": ExpertsConfig}
MODEL_LAYOUT = FileLayout(
    "model",
    lambda config: hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest(),
    final_name=WEIGHTS_FILE,
)


def save_model(model: Transformer, folder: PathLike, *, dtype: DTypeLike | None = None) -> None:
    """Writes a `Transformer` where `load_model` can read it.

    An earlier checkpoint of `save_model` is replaced whole, or stays whole if the save fails. Any
    other checkpoint is refused.

    Args:
        model: The model.
        folder: Created if need be.
        dtype: What to store the weights as; their own dtype if None. Quantised weights stay as they
            are, and adapters are stored in float32, unmerged.
    """
    write_model(model, folder, dtype, {})


def write_model(
    model: Transformer, folder: PathLike, dtype: DTypeLike | None, extra: JsonObject
) -> None:
    """`save_model`, with `extra` keys in the config."""
    if not isinstance(model, Transformer):
        raise TypeError(f"model must be a Transformer; got {type(model).__name__}")
    stored = as_dtype(model.dtype if dtype is None else dtype)
    folder = Path(folder).expanduser().resolve()
    check_replaceable(folder)
    tensors, formats, header = {}, {}, {"model_type": MODEL_TYPE, "format_version": _PLAIN_VERSION}
    quantized: JsonObject = {}
    for name, weight in named_weights(model, is_quantized).items():
        if isinstance(weight, QuantizedWeight):
            quantized[QUANTIZED_SECTION] = formats
            formats[name] = format_of(weight.values.dtype, weight.group)
            for part, array in named_weights(weight).items():
                tensors[f"{name}.{part}"] = np.ascontiguousarray(array)
            continue
        if isinstance(weight, RoundedWeight):
            quantized[TRAINABLE_KEY], weight = True, weight.source[...]
        tensors[name] = cast(name, weight, as_dtype("float32") if ".lora." in name else stored)
    if adapters := {path: _lora_to_json(lora) for path, lora in adapters_of(model).items()}:
        header |= {"format_version": _ADAPTERS_VERSION, _ADAPTER_SECTION: adapters}
    if quantized or model.config.int8_cache:
        header |= {"format_version": FORMAT_VERSION} | quantized
    stated = header | config_to_json(model.config) | extra
    write_checkpoint(folder, MODEL_LAYOUT, tensors, lambda _: stated)


def check_replaceable(folder: Path, writer: str = "save_model") -> None:
    """Raises if `folder` holds a checkpoint that the function `writer` did not write."""
    if not any((folder / file).exists() for file in (CONFIG_FILE, WEIGHTS_FILE, INDEX_FILE)):
        return
    stated = read_optional_json(folder / CONFIG_FILE)
    wrote = {
        "save_model": stated.get("model_type") == MODEL_TYPE,
        "save_heads": stated.get("model_type") in HEAD_TYPES,
        "save_drafter": OWN_SECTION in stated,
    }
    if not wrote[writer]:
        raise FileExistsError(
            f"{folder} holds a checkpoint that {writer} did not write, or one of another kind; "
            "choose another folder"
        )


def read_saved_config(stated: JsonObject) -> TransformerConfig:
    """The config in a `config.json` that `save_model` wrote. Version 1 has fewer fields."""
    check_format_version(stated.get("format_version"), FORMAT_VERSION)
    header = ("model_type", "format_version", DRAFTER_SECTION, _ADAPTER_SECTION)
    header += (QUANTIZED_SECTION, TRAINABLE_KEY)
    return config_from_json({key: value for key, value in stated.items() if key not in header})


def read_saved_adapters(
    stated: JsonObject, tensors: Tensors, skeleton: Transformer
) -> dict[str, LoRA]:
    """The adapters that `save_model` wrote, for the projections of a model of these shapes."""
    projections, adapters = projections_of(skeleton), {}
    section = ConfigReader(stated, []).section(_ADAPTER_SECTION)
    for path in section.stated:
        if path not in projections:
            raise ValueError(f"{_ADAPTER_SECTION} must name the model's projections; got {path}")
        *experts, outputs, inputs = projections[path].weight.shape
        settings, parts = section.section(path), {}
        layout = tuple((name, static_int("rows", rows, 1)) for name, rows in settings.get("layout"))
        groups, extra = divmod(outputs, sum(rows for _, rows in layout))
        if extra:
            raise settings.refusal("layout", f"runs of rows whose sum divides {outputs}")
        for name in settings.section("parts").stated:
            own, key = settings.section("parts").section(name), f"{path}.lora.parts.{name}"
            rank, rows = own.size("rank"), groups * dict(layout)[name]
            a = tensors.read(f"{key}.a", (*experts, rank, inputs))
            b = tensors.read(f"{key}.b", (*experts, rows, rank))
            parts[name] = Factors(a, b, own.number("scale"))
        adapters[path] = LoRA(parts, layout)
    return adapters


def saved_weight_files(stated: JsonObject, folder: Path) -> tuple[str, ...]:
    """The files to look for. A save that was killed at its last step left the weights unmoved."""
    unmoved = MODEL_LAYOUT.own_name(stated)
    return (unmoved,) if (folder / unmoved).is_file() else (WEIGHTS_FILE, INDEX_FILE)


def config_to_json(config: TransformerConfig) -> JsonObject:
    """Every field of `config`. Each mixer and each set of experts states its `kind`."""
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if not config.int8_cache:  # Earlier releases, which lack the field, can then read it.
        del fields["int8_cache"]
    return fields | {key: [*map(_part_to_json, fields[key])] for key in _PER_LAYER if fields[key]}


def config_from_json(fields: JsonObject) -> TransformerConfig:
    """The inverse of `config_to_json`."""
    parts = {key: [*map(_part_from_json, fields[key])] for key in _PER_LAYER if fields.get(key)}
    arguments: JsonObject = fields | parts
    return TransformerConfig(**arguments)


def _lora_to_json(lora: LoRA) -> JsonObject:
    parts = {name: {"rank": x.b.shape[-1], "scale": x.scale} for name, x in lora.parts.items()}
    return {"layout": lora.layout, "parts": parts}


def _part_to_json(part: object) -> JsonValue:
    kinds = [kind for kind, cls in _PARTS.items() if isinstance(part, cls)]
    return {"kind": kinds[0]} | vars(part) if kinds else part


def _part_from_json(part: JsonValue) -> object:
    if not isinstance(part, dict):
        return part
    kind = ConfigReader(part, []).choice("kind", _PARTS)
    return _PARTS[kind](**{key: value for key, value in part.items() if key != "kind"})
