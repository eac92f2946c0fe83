"""Stores a run as it goes, and resumes it only if all that decides its result is unchanged.

A run's `config.json` records its inputs by name, as plain values and digests. It is checked on what
it recorded, so a setting that a later release adds does not orphan it. Format 1 recorded a single
hash, which `format_1_rates` reproduces.
"""

import dataclasses
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from safetensors.numpy import load_file

from jaxspec.checkpoints.checkpoint import (
    CONFIG_FILE,
    check_format_version,
    read_json,
    reading_config,
)
from jaxspec.checkpoints.head_files import checksum, stated_checksum
from jaxspec.checkpoints.weights import fill_weights, named_weights
from jaxspec.checkpoints.writing import FileLayout, write_checkpoint
from jaxspec.core.checks import positive, static_int
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.model import Model
from jaxspec.core.types import AnyArray, JsonObject, PyTree
from jaxspec.models.drafting.draft_network import DraftNetwork
from jaxspec.models.drafting.target_profile import draft_dtype
from jaxspec.models.network.transformer import Transformer
from jaxspec.models.whole_pass import real_logits, whole_pass
from jaxspec.training.config import USUAL_RATE, TrainingConfig

FORMAT_VERSION = 2
_KIND = "jaxspec-training"
_LAYOUT = FileLayout("training", stated_checksum)


@dataclass(frozen=True)
class Approximately:
    """Numbers that another device may round differently. `tolerance` is relative to their norm."""

    values: list[float]
    tolerance: float


@dataclass(frozen=True)
class RunInputs:
    """All that decides a run's result.

    Attributes:
        named: Values that JSON can hold, dataclasses of those, or `Approximately`.
        format_1_rates: Each fingerprint that this run may have in format 1, with its learning rate.
    """

    named: dict[str, object]
    format_1_rates: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class StoredRun:
    """The folder in which a run with these `inputs` is stored."""

    folder: Path
    inputs: RunInputs

    def exists(self) -> bool:
        return (self.folder / CONFIG_FILE).exists()

    def store(self, step: int, learning_rate: float, state: PyTree) -> None:
        def describe(file: Path) -> JsonObject:
            return {
                "model_type": _KIND,
                "format_version": FORMAT_VERSION,
                "sha256": checksum(file),
                "step": step,
                "learning_rate": learning_rate,
                "inputs": {name: as_json(value) for name, value in self.inputs.named.items()},
            }

        tensors = {name: np.array(leaf, order="C") for name, leaf in named_weights(state).items()}
        write_checkpoint(self.folder, _LAYOUT, tensors, describe)

    def restore(self, like: PyTree) -> tuple[int, float, PyTree]:
        """The number of steps done, the run's learning rate, and its state, shaped as `like`."""
        folder, config = self.folder, read_json(self.folder / CONFIG_FILE)
        if config.get("model_type") != _KIND:
            raise FileExistsError(f"{folder} holds a checkpoint of no run; choose another folder")
        with reading_config(folder):
            check_format_version(config["format_version"], FORMAT_VERSION)
            path, step = folder / _LAYOUT.own_name(config), static_int("step", config["step"], 0)
            if config["format_version"] == 1:
                rate, changed = self.inputs.format_1_rates.get(config["run"]), []
            else:
                rate, named = positive("learning_rate", config["learning_rate"]), self.inputs.named
                stored = dict(config["inputs"]).items()
                changed = [name for name, value in stored if not matches(value, named.get(name))]
        if rate is None or changed:
            detail = f" (it differs in {', '.join(changed)})" if changed else ""
            raise ValueError(
                f"{folder} holds a run with another target, text or settings{detail}; "
                "repeat those, or choose another folder"
            )
        if not path.is_file() or checksum(path) != config["sha256"]:
            raise ValueError(f"{path} is missing or damaged; remove {folder} to start again")
        tensors = load_file(path)
        return step, rate, fill_weights(like, lambda name, _: tensors[name])


def remove_run(folder: Path) -> None:
    """Deletes the two files of the run in `folder`, and then the folder if it holds no others."""
    weights = folder / _LAYOUT.own_name(read_json(folder / CONFIG_FILE))
    (folder / CONFIG_FILE).unlink()
    weights.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def as_json(value: object) -> PyTree:
    """An input as it is stored."""
    if isinstance(value, Approximately):
        return value.values
    return json.loads(json.dumps(value, default=dataclasses.asdict))


def matches(stored: PyTree, value: object) -> bool:
    """Whether `value` agrees with all that was `stored`. It may have fields that are newer."""
    if isinstance(value, Approximately):
        if np.shape(stored) != np.shape(value.values):
            return False
        distance = np.linalg.norm(np.subtract(stored, value.values))
        return bool(distance <= value.tolerance * np.linalg.norm(stored))
    now = as_json(value)
    if isinstance(stored, dict) and isinstance(now, dict):
        return all(matches(each, now.get(name)) for name, each in stored.items())
    if isinstance(stored, list) and isinstance(now, list):
        return len(stored) == len(now) and all(map(matches, stored, now))
    return stored == now


def weights_digest(model: PyTree) -> str:
    """The SHA-256 of every leaf, of which one at a time is copied to the host."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(model):
        if isinstance(leaf, jax.Array):
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            # JAX keeps a host copy with each array that is read, so read a temporary one.
            leaf = jax.device_put(jax.random.key_data(leaf) if is_key else leaf, may_alias=False)
        array = np.ascontiguousarray(leaf)
        digest.update(f"{array.dtype.name}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def describe_target(target: Model, length: int) -> dict[str, object]:
    """The entries of `RunInputs.named` that identify a target, on passages of `length`."""
    weights: dict[str, object] = {"target_weights": weights_digest(target)}
    if type(target) is Transformer:
        return weights | {"target_config": target.config}
    # Another model may keep settings, and weights too, in static fields or closures.
    tokens = np.cumsum(np.arange(length)) * 7919 % target.vocab_size  # Scattered, and fixed.
    outputs = np.asarray(_probe(target, tokens[None].astype(np.int32))).ravel().tolist()
    tolerance = max(1e-3, 4 * float(jnp.finfo(draft_dtype(target)).eps))
    return weights | {"target_outputs": Approximately(outputs, tolerance)}


@jit_on_mesh()
def _probe(target: Model, tokens: AnyArray) -> Array:
    """At each position, the mean id under the target's distribution, and the token's log-prob."""
    logprobs = jax.nn.log_softmax(real_logits(target, whole_pass(target, tokens).hidden))
    mean_id = jnp.exp(logprobs) @ jnp.linspace(0, 1, target.vocab_size, dtype=jnp.float32)
    own = jnp.take_along_axis(logprobs, tokens[..., None], axis=-1)[..., 0]
    return jnp.nan_to_num(jnp.stack([mean_id, own]), neginf=0)


# Format 1 hashed the text of three dataclasses. These are the names and the fields that it saw.
_FORMAT_1_FIELDS = {
    "TargetProfile": "vocab_size hidden_width embedding_width fingerprint",
    "TransformerConfig": """vocab_size context_length width num_layers num_heads mlp_width
        num_kv_heads head_dim eos tied_head norm norm_eps activation gated_mlp qkv_bias
        attention_output_bias mlp_bias qk_norm rope_theta rope_scaling rope_magnitude window sinks
        fixed_context mixers mlps norm_place norm_offset qk_norm_across_heads value_norm
        attention_scale attention_gate sink_logits embedding_scale logit_cap layer_input_width
        layer_scale""",
    "TrainingConfig": "steps learning_rate batch_tokens passage_length max_tokens seed",
}


def format_1_rates(
    network: DraftNetwork,
    sizes: tuple[int, int, int | None],
    config: TrainingConfig,
    rate: float,
    frequencies: np.ndarray,
    last_passage: np.ndarray,
) -> dict[str, float]:
    """Each hash by which format 1 may know a run of `train_eagle` or `train_block`, and its rate.

    Args:
        sizes: The draft length, the batch size, and a block network's mask token.
        rate: The learning rate that a new run would have.
        frequencies: Of each id in the text.
        last_passage: Of those that are trained on.
    """

    def text(name: str, value: object) -> str:
        fields = (f"{each}={getattr(value, each)!r}" for each in _FORMAT_1_FIELDS[name].split())
        return f"{name}({', '.join(fields)})"

    def fingerprint(rate: float) -> str:
        texts = [
            text("TargetProfile", network.profile),
            text("TransformerConfig", network.config),
            str(network.features),
            str({name: leaf.shape for name, leaf in named_weights(network).items()}),
            str(sizes),
            text("TrainingConfig", dataclasses.replace(config, learning_rate=rate, max_tokens=1)),
            frequencies.tobytes().hex(),
            last_passage.tobytes().hex(),
        ]
        return hashlib.sha256(json.dumps(texts).encode()).hexdigest()

    # The release that wrote format 1 did not scale the default rate of an unpickled config.
    return {fingerprint(each): each for each in (rate, config.learning_rate or USUAL_RATE)}
