"""Reads a LoRA adapter of PEFT, and lays its factors out as a `Transformer`'s weights are."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from jaxspec.checkpoints.checkpoint import (
    ADAPTER_FILE,
    ADAPTER_WEIGHTS_FILE,
    CheckpointSource,
    read_json,
    reading_config,
)
from jaxspec.checkpoints.hf_config import TextModel
from jaxspec.checkpoints.hf_layout import Piece, pieces_of
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.tensors import BareNames, Tensors

T = TypeVar("T")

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
_ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+\..*")


class StoredFactors(NamedTuple):
    """They add `scale * b @ a` to a matrix. With a leading axis, they add that to each expert's."""

    a: np.ndarray
    b: np.ndarray
    scale: float

    def join(self, other: "StoredFactors") -> "StoredFactors":
        """Factors of a higher rank that add both changes."""
        b = np.concatenate([self.b, other.b * (other.scale / self.scale)], axis=-1)
        return StoredFactors(np.concatenate([self.a, other.a], axis=-2), b, self.scale)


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
        path = source.fetch([ADAPTER_WEIGHTS_FILE]) / ADAPTER_WEIGHTS_FILE
        if not path.is_file():
            raise source.lacks(path.name, ". Only safetensors are read, never pickles (.bin)")
        self.tensors = BareNames(Tensors(str(source.name), [path]))
        # Experts may be adapted one by one or all in one tensor, however the base stores them.
        self._expert_names = {_ONE_EXPERT.sub("0.down_proj.weight", key) for key in self.tensors}

    def changes(self, key: str) -> bool:
        """Whether the adapter holds anything for the base's tensor `key`."""
        return bool(self.replacement(key) or self._factor_names(key))

    def over(self, base: BareNames) -> "_Replaced":
        """The tensors of `base`, or the adapter's where it stores one whole."""
        return _Replaced(self, base)

    def replacement(self, key: str) -> str | None:
        """The name under which the adapter stores `key` whole, if it does."""
        module, _, kind = key.rpartition(".")
        return next(filter(self.tensors.__contains__, (f"{module}.base_layer.{kind}", key)), None)

    def factors(
        self, model: TextModel, name: str, shape: tuple[int, ...]
    ) -> tuple[dict[str, StoredFactors], np.ndarray]:
        """The factors for the matrix that a `Transformer` calls `name`, with its order of rows.

        They have a leading axis of experts, where a single matrix counts as one.

        Returns:
            The factors of each adapted projection that is fused in the matrix, whose `b` has zeros
            in the rows of the others; and the name of the projection that each row belongs to.
        """
        experts, outputs, inputs = (1, *shape)[-3:]
        owners, found = np.empty(outputs, object), {}
        for piece in pieces_of(model, self._expert_names, name, shape):
            projection = piece.tensor.removesuffix(".weight").rpartition(".")[2]
            owners[piece.rows % outputs] = projection
            if stored := self._stored_factors(piece):
                found.setdefault(projection, []).append((piece, stored))

        def join(pieces: list[tuple[Piece, StoredFactors]]) -> StoredFactors:
            """Experts that are stored one by one may differ in rank and scale, or have none."""
            rank, scale = max(each.b.shape[-1] for _, each in pieces), pieces[0][1].scale
            a = np.zeros((experts, rank, inputs), np.float32)
            b = np.zeros((experts * outputs, rank), np.float32)
            for piece, each in pieces:
                own = each.b.shape[-1]
                a[np.unique(piece.rows // outputs), :own] = each.a
                b[piece.rows, :own] = (
                    each.scale / scale * each.b.reshape(-1, own)[piece.stored_rows]
                )
            return StoredFactors(a, b.reshape(experts, outputs, rank), scale)

        return {projection: join(pieces) for projection, pieces in found.items()}, owners

    def _stored_factors(self, piece: Piece) -> StoredFactors | None:
        if piece.input_axis is None or not (names := self._factor_names(piece.tensor)):
            return None
        sizes = list(piece.shape)
        inputs = sizes.pop(piece.input_axis)
        experts, outputs = (1, *sizes)[-2:]
        target = self._full_name(piece.tensor, names[0])
        target = target if self._is_targeted(target) else target.removesuffix(".weight")
        rank = _matched(self._ranks, target, self._rank)
        alpha = _matched(self._alphas, target, self._alpha)
        if "lora_embedding" in names[0]:  # An embedding's factors are those of its transpose.
            b = self.tensors.read(names[0], (rank, outputs)).T
            a = self.tensors.read(names[1], (inputs, rank)).T
        else:
            a = self.tensors.read(names[0], (experts * rank, inputs))
            b = self.tensors.read(names[1], (outputs, rank * experts))
        return StoredFactors(
            a.astype(np.float32).reshape(experts, rank, inputs),
            b.astype(np.float32).reshape(outputs, rank, experts).transpose(2, 0, 1),
            alpha / (math.sqrt(rank) if self._stabilised else rank),
        )

    def _factor_names(self, key: str) -> tuple[str, str] | None:
        module, _, parameter = key.rpartition(".")
        if parameter != "weight":  # One of the two tensors that hold all experts.
            if not self._is_targeted(self._full_name(key, f"{module}.lora_A.weight")):
                return None
            # If both are adapted, PEFT wraps the module twice, with `down_proj` outermost.
            if parameter != "down_proj" and f"{module}.base_layer.lora_A.weight" in self.tensors:
                module += ".base_layer"
        for form in ("{}.lora_{}.weight", "{}.lora_embedding_{}"):
            if form.format(module, "A") in self.tensors:
                return form.format(module, "A"), form.format(module, "B")
        return None

    def _full_name(self, key: str, beside: str) -> str:
        """The name that the adapter's config has for `key`: with the prefix of `beside`."""
        prefix = self.tensors.stored(beside).removesuffix(beside)
        return prefix.removeprefix("base_model.model.") + key

    def _is_targeted(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{target}") for target in self._parameters)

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
        self._parameters = settings.get("target_parameters") or []
        if not isinstance(self._parameters, list):
            raise settings.refusal("target_parameters", "a list of names")
        for key in settings.unread:
            if settings.stated[key] and not _HARMLESS.fullmatch(key):
                raise settings.refusal(key, "off, as only plain LoRA is implemented")


@dataclass(frozen=True)
class _Replaced:
    adapter: Adapter
    base: BareNames

    def __contains__(self, key: str) -> bool:
        return key in self.base

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor, whole = self.base.read(key, shape), self.adapter.replacement(key)
        return self.adapter.tensors.read(whole, shape) if whole else tensor


def _pattern(settings: ConfigReader, key: str) -> re.Pattern[str]:
    """As in PEFT, a key matches the end of a module's name, from a dot on."""
    try:
        return re.compile(rf"(.*\.)?({key})")
    except re.error as error:
        raise ValueError(f"{settings.prefix}{key} must be a regular expression: {error}") from None


def _matched(patterns: dict[re.Pattern[str], T], module: str, default: T) -> T:
    return next((value for key, value in patterns.items() if key.fullmatch(module)), default)
