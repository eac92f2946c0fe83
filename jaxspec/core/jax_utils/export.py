"""Teaches `jax.export` to serialise the structure of the library's pytrees, as JSON."""

import dataclasses
import json
from typing import TypeVar

import jax

from jaxspec.core.jax_utils.static_function import StaticFunction

T = TypeVar("T")

STORED_NAMES = {
    "Acceptance": "jaxspec.drafters.acceptance:Acceptance",
    "Adaptive": "jaxspec.drafters.adaptive:Adaptive",
    "AdaptiveState": "jaxspec.drafters.adaptive:AdaptiveState",
    "Backlog": "jaxspec.drafters.backlog:Backlog",
    "BadWords": "jaxspec.processors.bad_words:BadWords",
    "Beams": "jaxspec.decoding.beam_results:Beams",
    "Block": "jaxspec.core.model:Block",
    "BlockDrafter": "jaxspec.drafters.block:BlockDrafter",
    "Candidates": "jaxspec.ops.types:Candidates",
    "Constraint": "jaxspec.processors.constraint:Constraint",
    "CursorModel": "jaxspec.models.adapters.cursor_model:CursorModel",
    "DecodingState": "jaxspec.decoding.state:DecodingState",
    "DeltaChain": "jaxspec.models.network.delta_net:Chain",
    "DeltaState": "jaxspec.models.network.delta_net:DeltaState",
    "DraftContext": "jaxspec.core.drafter:DraftContext",
    "DraftTree": "jaxspec.core.tree:DraftTree",
    "EagleDrafter": "jaxspec.drafters.eagle:EagleDrafter",
    "ExplicitDrafts": "jaxspec.speculation.explicit:ExplicitDrafts",
    "FunctionModel": "jaxspec.models.adapters.function_model:FunctionModel",
    "FunctionProcessor": "jaxspec.core.function_processor:FunctionProcessor",
    "Generation": "jaxspec.decoding.output:Generation",
    "HybridCache": "jaxspec.models.network.layer_caches:HybridCache",
    "Int8Heads": "jaxspec.ops.layers.int8_heads:Int8Heads",
    "KVCache": "jaxspec.models.network.kv_cache:KVCache",
    "KeyedGeneration": "jaxspec.decoding.output:KeyedGeneration",
    "LayerCache": "jaxspec.models.network.kv_cache:LayerCache",
    "Learner": "jaxspec.training.learner:Learner",
    "LogitBias": "jaxspec.processors.bias:LogitBias",
    "LookaheadDrafter": "jaxspec.drafters.lookahead:LookaheadDrafter",
    "Marker": "jaxspec.processors.marker:Marker",
    "MedusaDrafter": "jaxspec.drafters.medusa:MedusaDrafter",
    "MergedTree": "jaxspec.speculation.merging:MergedTree",
    "MinLength": "jaxspec.processors.min_length:MinLength",
    "ModelDrafter": "jaxspec.drafters.model:ModelDrafter",
    "ModelOutput": "jaxspec.core.model:ModelOutput",
    "NgramDrafter": "jaxspec.drafters.ngram:NgramDrafter",
    "NgramPool": "jaxspec.drafters.ngram_pool:NgramPool",
    "NoRepeatNgram": "jaxspec.processors.no_repeat:NoRepeatNgram",
    "Pages": "jaxspec.ops.operands:Pages",
    "PathNodes": "jaxspec.models.adapters.paths:PathNodes",
    "Penalties": "jaxspec.processors.penalties:Penalties",
    "PendingDelta": "jaxspec.models.network.delta_net:PendingDelta",
    "PendingKV": "jaxspec.models.network.kv_cache:PendingKV",
    "ProcessorChain": "jaxspec.core.processor:ProcessorChain",
    "RecurrentDrafter": "jaxspec.drafters.recurrent:RecurrentDrafter",
    "RecurrentModel": "jaxspec.models.adapters.recurrent_model:RecurrentModel",
    "RecyclingDrafter": "jaxspec.drafters.recycling:RecyclingDrafter",
    "Rollouts": "jaxspec.decoding.output:Rollouts",
    "Round": "jaxspec.decoding.round:Round",
    "Sample": "jaxspec.ops.types:Sample",
    "SamplingParams": "jaxspec.core.params:SamplingParams",
    "Scores": "jaxspec.decoding.score:Scores",
    "Sequences": "jaxspec.core.sequences:Sequences",
    "Stats": "jaxspec.decoding.output:Stats",
    "Stop": "jaxspec.core.stop:Stop",
    "SuffixDrafter": "jaxspec.drafters.suffix:SuffixDrafter",
    "TargetPass": "jaxspec.core.drafter:TargetPass",
    "ThinkingBudget": "jaxspec.processors.thinking:ThinkingBudget",
    "TokenLogprobs": "jaxspec.sampling.distribution:TokenLogprobs",
    "TopPDecay": "jaxspec.processors.top_p_decay:TopPDecay",
    "Verdict": "jaxspec.core.verdict:Verdict",
    "Window": "jaxspec.models.network.window:Window",
    "Writes": "jaxspec.models.network.delta_rule:Writes",
    "_BadWordsState": "jaxspec.processors.bad_words:_State",
    "_BudgetState": "jaxspec.processors.thinking:_State",
    "_ConstraintState": "jaxspec.processors.constraint:_State",
    "_CursorCache": "jaxspec.models.adapters.cursor_model:_Rows",
    "_DraftModelState": "jaxspec.drafters.model:_State",
    "_EagleState": "jaxspec.drafters.eagle:_State",
    "_History": "jaxspec.models.adapters.function_model:_History",
    "_LookaheadState": "jaxspec.drafters.lookahead:_State",
    "_MedusaState": "jaxspec.drafters.medusa:_State",
    "_MinLengthState": "jaxspec.processors.min_length:_State",
    "_NoRepeatState": "jaxspec.processors.no_repeat:_State",
    "_PenaltiesState": "jaxspec.processors.penalties:_State",
    "_RecurrentNodes": "jaxspec.models.adapters.recurrent_model:_Nodes",
    "_Restarted": "jaxspec.core.turns:_Restarted",
    "_TopPDecayState": "jaxspec.processors.top_p_decay:_State",
}
"""The name under which exported bytes know each class that a user's function can take or return.

Users have stored these names, so they never change. They only look like paths: a class may move,
and one that is renamed changes its key here. A class that is not listed cannot be exported.
"""

_STATIC_CLASSES: dict[str, type] = {}


def register_dataclass(cls: type) -> None:
    """Registers a pytree class whose static data is a tuple."""
    if name := STORED_NAMES.get(cls.__name__):
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=name,
            serialize_auxdata=lambda constants: json.dumps(constants, default=_encode).encode(),
            deserialize_auxdata=lambda text: _with_tuples(json.loads(text, object_hook=_decode)),
        )


def register_named_tuples() -> None:
    """Registers the named tuples that the package has defined so far. Call it once."""
    for cls in tuple.__subclasses__():
        if cls.__module__.startswith("jaxspec.") and (name := STORED_NAMES.get(cls.__name__)):
            jax.export.register_namedtuple_serialization(cls, serialized_name=name)


def exportable_constant(cls: type[T]) -> type[T]:
    """Lets an exported pytree hold instances of this dataclass in its static fields."""
    _STATIC_CLASSES[STORED_NAMES[cls.__name__]] = cls
    return cls


@dataclasses.dataclass(frozen=True, eq=False)
class _ExportedFunction:
    """Stands for a function whose work is in the exported program. Its namesakes match it."""

    name: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticFunction | _ExportedFunction) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)


def _encode(value: object) -> object:
    if isinstance(value, StaticFunction | _ExportedFunction):
        return {"function": value.name}
    if type(value) in _STATIC_CLASSES.values():
        return {"class": STORED_NAMES[type(value).__name__], "fields": list(vars(value).items())}
    if hasattr(value, "tolist"):  # A NumPy scalar.
        return value.tolist()  # pyright: ignore[reportAttributeAccessIssue]
    raise TypeError(f"a static field must hold numbers or strings to be exported; got {value!r}")


def _decode(record: dict[str, object]) -> object:
    match record:
        case {"function": str(name)}:
            return _ExportedFunction(name)
        case {"class": str(name), "fields": list(fields)} if name in _STATIC_CLASSES:
            value = object.__new__(_STATIC_CLASSES[name])
            vars(value).update(map(_with_tuples, fields))  # pyright: ignore
            return value
    raise ValueError(f"an exported static field must be one of jaxspec's; got {record}")


def _with_tuples(value: object) -> object:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
