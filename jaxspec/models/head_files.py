"""Stores draft heads: safetensors named by their checksum, beside a versioned JSON config.

New weights never overwrite old ones, so replacing the config switches both in one atomic step.
"""

import dataclasses
import hashlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from jaxspec.core.model import Model
from jaxspec.core.protocols import check_protocol
from jaxspec.models.checkpoint import CONFIG_FILE, check_format_version, find_checkpoint, read_json
from jaxspec.models.heads import MedusaHeads, RecurrentHead
from jaxspec.models.target_profile import TargetProfile
from jaxspec.models.weights import as_dtype, cast, named_weights

FORMAT_VERSION = 1
# Each `model_type`, its class, and the arguments that give it its shape.
_KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "jaxspec-medusa": (MedusaHeads, ("num_heads", "mlp_width")),
    "jaxspec-recurrent": (RecurrentHead, ("num_layers", "mlp_width")),
}


def save_heads(heads: Any, folder: str | os.PathLike[str], *, dtype: Any = "float32") -> None:
    """Writes `MedusaHeads` or a `RecurrentHead` where `load_heads` can read them.

    Earlier heads in `folder` stay readable until the new ones are complete, and are then replaced.
    A folder that holds a model is refused.

    Args:
        heads: The heads.
        folder: Created if need be.
        dtype: What to store the weights as. They are float32 again once loaded.
    """
    kind = next((kind for kind, (cls, _) in _KINDS.items() if isinstance(heads, cls)), None)
    if kind is None:
        raise TypeError(f"heads must be MedusaHeads or a RecurrentHead; got {type(heads).__name__}")
    dtype, folder = as_dtype(dtype), Path(folder).expanduser()
    earlier = replaceable_weights(folder)
    tensors = {name: cast(name, weight, dtype) for name, weight in named_weights(heads).items()}
    content = safetensors.numpy.save(tensors)
    checksum = hashlib.sha256(content).hexdigest()
    config = {
        "model_type": kind,
        "format_version": FORMAT_VERSION,
        "sha256": checksum,
        **{name: getattr(heads, name) for name in _KINDS[kind][1]},
        "target": dataclasses.asdict(heads.profile),
    }
    weights = folder / _weights_file(checksum)
    folder.mkdir(parents=True, exist_ok=True)
    _write_atomically(weights, content)
    _write_atomically(folder / CONFIG_FILE, f"{json.dumps(config, indent=2)}\n".encode())
    if earlier is not None and earlier != weights:
        earlier.unlink(missing_ok=True)


def load_heads(name: str | os.PathLike[str], target: Any, *, revision: str | None = None) -> Any:
    """The `MedusaHeads` or `RecurrentHead` that `save_heads` wrote.

    Args:
        name: A folder, or a name on the Hugging Face Hub, which needs the `hf` extra.
        target: The model that they were made for, in any dtype, or a fine-tuned copy of it.
        revision: A branch, tag or commit on the hub.
    """
    check_protocol("target", target, Model)
    folder = find_checkpoint(name, revision, (CONFIG_FILE, "heads-*.safetensors"))
    config = read_json(folder / CONFIG_FILE)
    try:
        skeleton, path = _skeleton(config), folder / _weights_file(config["sha256"])
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"the config of {name} cannot be used: {reason}") from error
    skeleton.profile.check(f"the heads in {name}", target)
    if not path.is_file():
        raise FileNotFoundError(f"{name} lacks {path.name}, which its {CONFIG_FILE} names")
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != config["sha256"]:
        raise ValueError(f"{path} is damaged or partial: its checksum is not that in {CONFIG_FILE}")
    tensors = {key: _as_float32(**view) for key, view in safetensors.deserialize(content)}
    shapes = {key: weight.shape for key, weight in named_weights(skeleton).items()}
    if shapes != {key: tensor.shape for key, tensor in tensors.items()}:
        raise ValueError(f"the sizes in the config of {name} are not those of {path.name}")
    return jax.tree.unflatten(jax.tree.structure(skeleton), [tensors[key] for key in shapes])


def replaceable_weights(folder: Path) -> Path | None:
    """The file of the heads in `folder`, if any. Raises if its config is of anything else."""
    if not (folder / CONFIG_FILE).exists():
        return None
    config = read_json(folder / CONFIG_FILE)
    if str(config.get("model_type")) not in _KINDS:
        raise FileExistsError(
            f"{folder} holds a checkpoint that save_heads did not write; choose another folder"
        )
    return folder / _weights_file(config.get("sha256"))


def _skeleton(config: dict[str, Any]) -> Any:
    """The heads that a config describes, with shapes in place of weights."""
    kind = config["model_type"]
    if kind not in _KINDS:
        raise ValueError(f"model_type must be one of {', '.join(_KINDS)}; got {kind!r}")
    check_format_version(config["format_version"], FORMAT_VERSION)
    cls, sizes = _KINDS[kind]
    profile, arguments = TargetProfile(**config["target"]), {name: config[name] for name in sizes}
    return jax.eval_shape(lambda: cls(profile, **arguments, rngs=nnx.Rngs(0)))


def _weights_file(checksum: Any) -> str:
    if not re.fullmatch("[0-9a-f]{64}", str(checksum)):
        raise ValueError(f"sha256 must be 64 hexadecimal digits; got {checksum!r}")
    return f"heads-{checksum[:16]}.safetensors"


def _as_float32(dtype: str, shape: list[int], data: Any) -> jax.Array:
    # safetensors' own reader of bytes knows no bfloat16.
    stored = as_dtype({"F32": "float32", "F16": "float16", "BF16": "bfloat16"}.get(dtype, dtype))
    return jnp.asarray(np.frombuffer(data, stored).reshape(shape).astype(np.float32))


def _write_atomically(path: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        staged = Path(scratch, path.name)
        with staged.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(staged, path)
