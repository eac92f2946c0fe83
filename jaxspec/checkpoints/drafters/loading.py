"""Finds what kind of drafter a checkpoint holds, and loads its network."""

import shlex
from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np
from flax import nnx

from jaxspec.checkpoints.checkpoint import (
    OWN_SECTION,
    WEIGHTS_FILE,
    CheckpointSource,
    check_format_version,
    reading_config,
)
from jaxspec.checkpoints.drafters.block import plan_deepspec, plan_speculators, plan_z_lab
from jaxspec.checkpoints.drafters.common import SPECULATORS_TYPE, Known, Plan, class_names
from jaxspec.checkpoints.drafters.eagle import MTP_KINDS, is_shaped_like, plan_eagle, plan_mtp
from jaxspec.checkpoints.drafters.own_format import (
    FORMAT_VERSION,
    OWN_TYPES,
    plan_own,
    with_num_heads,
)
from jaxspec.checkpoints.drafters.vocabulary import (
    EMBEDDING_TENSOR,
    borrowed_vocabulary,
    check_embedding,
    read_vocabulary,
)
from jaxspec.checkpoints.hf_weights import HfWeights
from jaxspec.checkpoints.loading import check_unchanged, describe_model
from jaxspec.checkpoints.quantized import tensor_reader
from jaxspec.checkpoints.saving import saved_weight_files
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.checkpoints.tensors import BareNames, find_tensors, weight_files
from jaxspec.checkpoints.weights import cast, fill_weights
from jaxspec.core.model import Model
from jaxspec.core.types import JsonObject
from jaxspec.models.drafting.draft_network import DraftNetwork
from jaxspec.models.drafting.eagle import EagleNetwork
from jaxspec.models.drafting.target_profile import TargetProfile, draft_dtype
from jaxspec.models.network.transformer import Transformer

_Planner = Callable[[ConfigReader, Known], Plan]

SPECULATORS_KINDS: dict[str, _Planner] = {
    "eagle3": plan_eagle,
    "dflash": plan_speculators,
    "dspark": plan_speculators,
}
# None of these tensors takes part in the logits.
_UNUSED = r"t2d|(verifier_norm|verifier_lm_head|confidence_head)\..*"
_NOT_MTP = r"(?!mtp\.).*"


def load_network(
    source: CheckpointSource,
    stated: JsonObject,
    target: Model,
    features: tuple[int, ...] | None,
    warnings: list[str],
) -> DraftNetwork | None:
    """The network that the config `stated` describes, or None if it describes a plain model."""
    settings, made_for = ConfigReader(stated, warnings), None
    with reading_config(source.name):
        if OWN_SECTION in stated:
            check_format_version(stated[OWN_SECTION]["format_version"], FORMAT_VERSION)
            made_for = TargetProfile(**stated[OWN_SECTION]["target"])
        planner = _planner(settings)
    if planner is None:
        return _load_mtp(source, target) if stated.get("model_type") in MTP_KINDS else None
    with reading_config(source.name):
        files, reader = weight_files(settings), tensor_reader(settings)
    if made_for is not None:
        made_for.check(f"the drafter in {source.name}", target)
        files = saved_weight_files(stated, source.folder)
    tensors = find_tensors(source, files, warnings, reader, _conversion(source))
    check_unchanged(source, stated)

    names = BareNames(tensors)
    known = Known(TargetProfile.of(target), features=features, tensors=names)
    if isinstance(target, Transformer):
        config = target.config
        known = replace(known, depth=config.num_layers, embedding_scale=config.embedding_scale)
    with reading_config(source.name):
        plan = planner(settings, known)
        skeleton = _skeleton(plan, target)
    names.rename("midlayer.", "layers.0.")
    if made_for is None:
        borrowed = borrowed_vocabulary(target)
    else:  # `save_drafter` stored whatever the network held, and the profile has been checked.
        borrowed, plan = (None, None), replace(plan, has_targets_embedding=False)
    vocabulary = read_vocabulary(tensors, plan, skeleton, target, borrowed)
    network = _filled(skeleton, plan, names, _UNUSED)
    network.vocabulary = vocabulary
    with reading_config(source.name):
        return _unpadded(network, stated.get(OWN_SECTION, {}))


def _planner(settings: ConfigReader) -> _Planner | None:
    if SPECULATORS_TYPE in settings.stated:
        return SPECULATORS_KINDS[settings.choice(SPECULATORS_TYPE, SPECULATORS_KINDS)]
    if settings.stated.get("model_type") in OWN_TYPES:
        return plan_own
    classes = class_names(settings)
    if "peagle" in classes or "dflash2" in classes:
        raise settings.refusal("architectures", "other than P-EAGLE and DFlash 2")
    if "dflash" in classes or "dflash_config" in settings.stated:
        return plan_z_lab
    if "dspark" in classes:
        return plan_deepspec
    return plan_eagle if "eagle3" in classes or "draft_vocab_size" in settings.stated else None


def _conversion(source: CheckpointSource) -> str:
    """The commands that turn a pickled drafter into a folder that loads."""
    folder, steps = source.folder.as_posix(), ""
    if source.commit is not None:
        folder = str(source.name).rpartition("/")[2]
        steps = (
            f"`hf download {source.name} --revision {source.commit} --local-dir {folder}`, then "
        )
    script = (
        "import sys, torch, safetensors.torch as s; d = sys.argv[1]; "
        "t = torch.load(d + '/pytorch_model.bin', map_location='cpu', weights_only=True); "
        f"s.save_file({{k: v.contiguous().clone() for k, v in t.items()}}, d + '/{WEIGHTS_FILE}')"
    )
    return (
        f'to convert one that you trust, run {steps}`python -c "{script}" {shlex.quote(folder)}`, '
        f"and load the folder {folder}"
    )


def _load_mtp(source: CheckpointSource, target: Model) -> DraftNetwork | None:
    """The MTP layer in the target's own checkpoint. Loading the target gave any warnings."""
    _, config, files, reader, model = describe_model(source, None, [])
    if model is None or not is_shaped_like(model, target):
        return None
    names = BareNames(find_tensors(source, files, [], reader))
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
    """`skeleton` with its stored weights. Only tensors that match `unused` may be left over."""
    layers = plan.text_model
    stored = names if layers is None else HfWeights(layers, names, None, [])
    network = fill_weights(
        skeleton,
        lambda key, leaf: jax.device_put(cast(key, stored.read(key, leaf.shape), leaf.dtype)),
    )
    names.ignore(unused)
    stored.check_all_read()
    return network


def _unpadded(network: DraftNetwork, own_section: JsonObject) -> DraftNetwork:
    """Removes the heads that saving added, unless they have since been trained elsewhere."""
    if "heads" not in own_section or not isinstance(network, EagleNetwork):
        return network

    def used(network: EagleNetwork) -> int:
        outputs = (layer.attention.output for layer in network.layers if layer.attention)
        return sum(int(np.count_nonzero(np.asarray(output.weight[...]))) for output in outputs)

    original = with_num_heads(network, **own_section["heads"])
    return original if used(original) == used(network) else network
