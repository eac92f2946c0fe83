"""Finds what kind of drafter a checkpoint holds, and loads its network."""

from collections.abc import Callable
from dataclasses import replace

import jax
from flax import nnx

from jaxspec.checkpoints.checkpoint import check_format_version, reading_config
from jaxspec.checkpoints.drafters.block import plan_deepspec, plan_speculators, plan_z_lab
from jaxspec.checkpoints.drafters.common import (
    FORMAT_VERSION,
    OURS,
    SPECULATORS,
    Plan,
    Target,
    class_names,
)
from jaxspec.checkpoints.drafters.eagle import MTP_KINDS, is_shaped_like, plan_eagle, plan_mtp
from jaxspec.checkpoints.drafters.vocabulary import (
    EMBEDDING_TENSOR,
    check_embedding,
    read_vocabulary,
)
from jaxspec.checkpoints.hf_weights import Weights
from jaxspec.checkpoints.loading import Source, describe
from jaxspec.checkpoints.saving import saved_weight_files
from jaxspec.checkpoints.settings import Settings
from jaxspec.checkpoints.tensors import BareNames, find_tensors, tensor_reader, weight_files
from jaxspec.checkpoints.weights import cast, named_weights
from jaxspec.core.model import Model
from jaxspec.core.types import JsonObject
from jaxspec.models.drafting.draft_network import DraftNetwork
from jaxspec.models.drafting.target_profile import TargetProfile, draft_dtype
from jaxspec.models.network.transformer import Transformer

_Planner = Callable[[Settings, Target], Plan]

SPECULATORS_KINDS: dict[str, _Planner] = {
    "eagle3": plan_eagle,
    "dflash": plan_speculators,
    "dspark": plan_speculators,
}
# None of these takes part in the logits.
_UNUSED = r"t2d|(verifier_norm|verifier_lm_head|confidence_head)\..*"
_NOT_MTP = r"(?!mtp\.).*"
_CONVERSION = (
    'to convert one that you trust, run this in its folder: python -c "import torch, '
    "safetensors.torch as s; s.save_file(torch.load('pytorch_model.bin', map_location='cpu', "
    "weights_only=True), 'model.safetensors')\""
)


def load_network(
    source: Source,
    stated: JsonObject,
    target: Model,
    features: tuple[int, ...] | None,
    doubts: list[str],
) -> DraftNetwork | None:
    """The network that the config `stated` describes, or None if that is of no such drafter."""
    settings = Settings(stated, doubts)
    with reading_config(source.name):
        planner = _planner(settings)
    if planner is None:
        return _load_mtp(source, target) if stated.get("model_type") in MTP_KINDS else None
    depth = target.config.num_layers if isinstance(target, Transformer) else None
    with reading_config(source.name):
        files, reader = weight_files(settings), tensor_reader(settings)
        plan = planner(settings, Target(TargetProfile.of(target), depth, features))
        skeleton, made_for = _skeleton(plan, target), None
        if OURS in stated:
            check_format_version(stated[OURS]["format_version"], FORMAT_VERSION)
            made_for = TargetProfile(**stated[OURS]["target"])
    if made_for is not None:
        made_for.check(f"the drafter in {source.name}", target)
        files, plan = (
            saved_weight_files(stated, source.folder),
            replace(plan, has_targets_embedding=False),
        )
    tensors = find_tensors(str(source.name), files, source.fetch, doubts, reader, _CONVERSION)
    names = BareNames(tensors)
    names.rename("midlayer.", "layers.0.")
    vocabulary = read_vocabulary(tensors, names, plan, skeleton, target)
    network = _filled(skeleton, plan, names, _UNUSED)
    network.vocabulary = vocabulary
    return network


def _planner(settings: Settings) -> _Planner | None:
    if SPECULATORS in settings.stated:
        return SPECULATORS_KINDS[settings.choice(SPECULATORS, SPECULATORS_KINDS)]
    classes = class_names(settings)
    if "peagle" in classes or "dflash2" in classes:
        raise settings.refusal("architectures", "other than P-EAGLE and DFlash 2")
    if "dflash" in classes or "dflash_config" in settings.stated:
        return plan_z_lab
    if "dspark" in classes:
        return plan_deepspec
    return plan_eagle if "eagle3" in classes or "draft_vocab_size" in settings.stated else None


def _load_mtp(source: Source, target: Model) -> DraftNetwork | None:
    """Whatever is doubtful in the target's own checkpoint was said when that was loaded."""
    _, config, files, reader, model = describe(source, None, [])
    if model is None or not is_shaped_like(model, target):
        return None
    names = BareNames(find_tensors(str(source.name), files, source.fetch, [], reader))
    if "mtp.fc.weight" not in names:
        raise ValueError(
            f"{source.name} has no mtp.* tensors, which transformers drops when it saves a model; "
            "name the checkpoint that it was tuned from"
        )
    embedding = names.read(EMBEDDING_TENSOR, (config.vocab_size, config.width))
    check_embedding(str(source.name), embedding, target)
    with reading_config(source.name):
        plan = plan_mtp(model, target)
    return _filled(_skeleton(plan, target), plan, names, _NOT_MTP)


def _skeleton(plan: Plan, target: Model) -> DraftNetwork:
    """The network in the target's dtype, with shapes in place of weights."""
    dtype = draft_dtype(target)
    return jax.eval_shape(lambda: plan.build(rngs=nnx.Rngs(0), dtype=dtype))


def _filled(skeleton: DraftNetwork, plan: Plan, names: BareNames, unused: str) -> DraftNetwork:
    usual = plan.layers.architecture
    architecture = replace(usual, tensors={**usual.tensors, **plan.tensors}, unused=unused)
    weights = Weights(plan.layers._replace(architecture=architecture), names, None, [])
    leaves = [
        jax.device_put(cast(key, weights.read(key, leaf.shape), leaf.dtype))
        for key, leaf in named_weights(skeleton).items()
    ]
    weights.check_all_read()
    return jax.tree.unflatten(jax.tree.structure(skeleton), leaves)
