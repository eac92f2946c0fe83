"""Writes a model's adapters as a LoRA adapter of PEFT."""

import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxspec.checkpoints.architectures import MULTIMODAL
from jaxspec.checkpoints.checkpoint import ADAPTER_FILE, ADAPTER_WEIGHTS_FILE, CheckpointSource
from jaxspec.checkpoints.export.folder import write_json, write_tensors
from jaxspec.checkpoints.export.template import Template
from jaxspec.checkpoints.hf_layout import pieces_of, stored_tensor
from jaxspec.checkpoints.lora import StoredFactors
from jaxspec.checkpoints.weights import cast
from jaxspec.models.network.lora import adapters_of, projections_of
from jaxspec.models.network.transformer import Transformer


def write_adapter(
    folder: Path,
    model: Transformer,
    template: Template,
    base: CheckpointSource | None,
    dtype: np.dtype | None,
) -> None:
    """Writes the adapters of `model`, for the model that `template` describes."""
    # PEFT goes by the names of modules in memory, whatever the checkpoint's files call them.
    is_multimodal = template.stated["model_type"] in MULTIMODAL
    root = "model.language_model." if is_multimodal else template.text_model.architecture.root
    targets = {
        root + key.removesuffix(".weight"): factors
        for key, factors in _by_tensor(model, template).items()
    }
    tensors = {}
    for target, (a, b, _) in targets.items():
        module = target
        if a.ndim == 3:  # A parameter of the experts' module. PEFT wraps that once for each.
            module = target.rpartition(".")[0]
            if not target.endswith("down_proj") and f"{module}.down_proj" in targets:
                module += ".base_layer"
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        for letter, factor in (("A", a), ("B", b)):
            key = f"base_model.model.{module}.lora_{letter}.weight"
            tensors[key] = cast(key, factor, factor.dtype if dtype is None else dtype)
    write_tensors(folder / ADAPTER_WEIGHTS_FILE, tensors)

    ranks = {target: each.b.shape[-1] for target, each in targets.items()}
    alphas = {target: each.scale * ranks[target] for target, each in targets.items()}
    rank, alpha = statistics.mode(ranks.values()), statistics.mode(alphas.values())
    stated = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base
        and str(base.name if base.commit else base.folder.resolve()),
        "revision": base and base.commit,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {target: each for target, each in ranks.items() if each != rank},
        "alpha_pattern": {target: each for target, each in alphas.items() if each != alpha},
        "target_modules": [target for target, each in targets.items() if each.a.ndim == 2],
        "target_parameters": [target for target, each in targets.items() if each.a.ndim == 3],
        "fan_in_fan_out": template.text_model.architecture.transposed,
    }
    write_json(folder / ADAPTER_FILE, stated)


def _by_tensor(model: Transformer, template: Template) -> dict[str, StoredFactors]:
    """The factors for each adapted tensor, with all of a layer's experts in one."""
    projections, found = projections_of(model), {}
    for path, lora in adapters_of(model).items():
        shape = projections[path].weight.shape
        pieces = pieces_of(template.text_model, (), f"{path}.weight", shape)
        for name, part in lora.parts.items():
            a, owned = np.asarray(part.a[...]), lora.rows(name)
            b = np.zeros((*shape[:-1], a.shape[-2]), a.dtype)
            b[..., owned, :] = np.asarray(part.b[...])
            for piece in pieces:
                if not owned[piece.rows % len(owned)].any():
                    continue
                rows = [size for axis, size in enumerate(piece.shape) if axis != piece.input_axis]
                of_b = replace(piece, shape=(*rows, b.shape[-1]), input_axis=len(rows))
                new = StoredFactors(a, stored_tensor([of_b], [b]), part.scale)
                found[piece.tensor] = (
                    found[piece.tensor].join(new) if piece.tensor in found else new
                )
    return found
