"""Merges a LoRA adapter of PEFT into the tensors of its base model."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from jaxspec.checkpoints.checkpoint import ADAPTER_FILE, CheckpointSource, read_json, reading_config
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.tensors import BareNames, Tensors

T = TypeVar("T")

_WEIGHTS_FILE = "adapter_model.safetensors"
# These keys say where the adapter came from, how it was trained, or what its tensors show anyway.
# Any other key must be off.
_HARMLESS = re.compile(
    r"auto_mapping|base_model_name_or_path|revision|peft_version|inference_mode|runtime_config"
    r"|lora_dropout|eva_config|megatron_core|qalora_group_size|fan_in_fan_out|bias"
    r"|(target|exclude)_modules|modules_to_save|layers_to_transform|layers_pattern"
    r"|ensure_weight_tying|(target_)?modules_to_tie"
)
# The other initialisations also change the base model, and that change is not stored.
_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


def adapter_files(folder: Path) -> str:
    """The names of a PEFT adapter's files in `folder`; empty if there are none."""
    paths = [*folder.glob(ADAPTER_FILE), *sorted(folder.glob("adapter_model*"))]
    return ", ".join(path.name for path in paths)


def base_of(adapter: CheckpointSource, progress: bool | None = False) -> CheckpointSource:
    """The model that an adapter was trained on."""
    stated = read_json(adapter.folder / ADAPTER_FILE)
    base = stated.get("base_model_name_or_path")
    if not (base and isinstance(base, str)):
        raise ValueError(
            f"{adapter.name} is an adapter that names no base_model_name_or_path; "
            f"use load_model(base, adapter={str(adapter.name)!r})"
        )
    is_folder = Path(base).expanduser().is_dir()  # A local copy of the base has no revisions.
    return CheckpointSource(base, None if is_folder else stated.get("revision"), progress)


class Adapter:
    """The adapter in a folder or on the hub.

    Attributes:
        tensors: Its low-rank factors, and the modules that it stores whole.
    """

    def __init__(self, source: CheckpointSource) -> None:
        settings = ConfigReader(read_json(source.folder / ADAPTER_FILE), [])
        with reading_config(source.name):
            self._read(settings)
        path = source.fetch([_WEIGHTS_FILE]) / _WEIGHTS_FILE
        if not path.is_file():
            raise source.lacks(path.name, ". Only safetensors are read, never pickles (.bin)")
        self.tensors = BareNames(Tensors(str(source.name), [path]))

    def changes(self, key: str) -> bool:
        """Whether the adapter holds anything for the base's tensor `key`."""
        return bool(self.replacement(key) or self._factors(key))

    def over(self, base: BareNames, transposed: bool) -> "_Merged":
        """The tensors of `base`, adapted. They are `transposed` if stored `[inputs, outputs]`."""
        return _Merged(self, base, transposed)

    def replacement(self, key: str) -> str | None:
        """The name under which the adapter stores `key` whole, if it does."""
        module, _, kind = key.rpartition(".")
        return next(filter(self.tensors.__contains__, (f"{module}.base_layer.{kind}", key)), None)

    def change(self, key: str, shape: tuple[int, ...], transposed: bool) -> np.ndarray | None:
        """What the low-rank factors add to the matrix `key`, in float32."""
        if len(shape) != 2 or not (factors := self._factors(key)):
            return None
        transposed |= "lora_embedding" in factors[0]
        outputs, inputs = shape[::-1] if transposed else shape
        module = self.tensors.stored(factors[0]).rpartition(".lora_")[0]
        module = module.removeprefix("base_model.model.")
        rank = _matched(self._ranks, module, self._rank)
        alpha = _matched(self._alphas, module, self._alpha)
        down = self.tensors.read(factors[0], (rank, inputs)).astype(np.float32)
        up = self.tensors.read(factors[1], (outputs, rank)).astype(np.float32)
        product = up @ down * (alpha / (math.sqrt(rank) if self._stabilised else rank))
        return product.T if transposed else product

    def _factors(self, key: str) -> tuple[str, str] | None:
        module = key.removesuffix(".weight")
        for form in ("{}.lora_{}.weight", "{}.lora_embedding_{}"):
            if form.format(module, "A") in self.tensors:
                return form.format(module, "A"), form.format(module, "B")
        return None

    def _read(self, settings: ConfigReader) -> None:
        settings.choice("peft_type", ["LORA"])
        if settings.get("task_type") not in (None, "CAUSAL_LM"):
            raise settings.refusal("task_type", "CAUSAL_LM")
        if settings.get("init_lora_weights") not in _INITIALISATIONS:
            raise settings.refusal("init_lora_weights", "a way that leaves the base model alone")
        self._rank, self._alpha = settings.size("r", 8), settings.number("lora_alpha", 8)
        self._stabilised = settings.flag("use_rslora")
        ranks, alphas = settings.section("rank_pattern"), settings.section("alpha_pattern")
        self._ranks = {_pattern(ranks, key): ranks.size(key) for key in ranks.stated}
        self._alphas = {_pattern(alphas, key): alphas.number(key) for key in alphas.stated}
        for key in settings.unread:
            if settings.stated[key] and not _HARMLESS.fullmatch(key):
                raise settings.refusal(key, "off, as only plain LoRA is implemented")


@dataclass(frozen=True)
class _Merged:
    adapter: Adapter
    base: BareNames
    transposed: bool

    def __contains__(self, key: str) -> bool:
        return key in self.base

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = self.base.read(key, shape)
        if whole := self.adapter.replacement(key):
            tensor = self.adapter.tensors.read(whole, shape)
        change = self.adapter.change(key, shape, self.transposed)
        return tensor if change is None else tensor.astype(np.float32) + change


def _pattern(settings: ConfigReader, key: str) -> re.Pattern[str]:
    """As in PEFT, a key matches the end of a module's name, from a dot on."""
    try:
        return re.compile(rf"(.*\.)?({key})")
    except re.error as error:
        raise ValueError(f"{settings.prefix}{key} must be a regular expression: {error}") from None


def _matched(patterns: dict[re.Pattern[str], T], module: str, default: T) -> T:
    return next((value for key, value in patterns.items() if key.fullmatch(module)), default)
