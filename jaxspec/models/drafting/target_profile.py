"""What a drafting network records about the target that it was made for."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.checks import FLOAT_DTYPES, static_int
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.model import Model, causal_inputs
from jaxspec.core.protocols import check_protocol

_SIZES = ("vocab_size", "hidden_width", "embedding_width")
_ONE_TOKEN = jax.ShapeDtypeStruct((1, 1), jnp.int32)
_PROBED_IDS, _PROBED_COLUMNS = 8, 4
# Rounding and fine-tuning leave an embedding far closer than this; other models are near 1.4.
_TOLERANCE = 0.4


@dataclass(frozen=True)
class TargetProfile:
    """A model's sizes, and a few entries of its embedding to tell it from others of those sizes."""

    vocab_size: int
    hidden_width: int
    embedding_width: int
    fingerprint: tuple[float, ...]

    def __post_init__(self) -> None:
        for name in _SIZES:
            vars(self)[name] = static_int(name, getattr(self, name), 1, 2**31 - 1)
        vars(self)["fingerprint"] = tuple(float(entry) for entry in self.fingerprint)

    @staticmethod
    def of(target: Model) -> "TargetProfile":
        """The profile of a model whose weights are concrete."""
        check_protocol("target", target, Model)
        sizes = _sizes(target)
        return TargetProfile(*sizes, tuple(round(entry, 5) for entry in _probe(target).tolist()))

    def check_sizes(self, name: str, target: Model) -> None:
        """Raises unless `target`, which may be traced, has these sizes."""
        for size, found in zip(_SIZES, _sizes(target), strict=True):
            if found != getattr(self, size):
                raise ValueError(
                    f"{name} must be made for this target, whose {size} is {found}; "
                    f"got weights for another model, with {getattr(self, size)}"
                )

    def check(self, name: str, target: Model) -> None:
        """Raises unless `target` is this model, in any dtype, or a fine-tuned copy of it."""
        self.check_sizes(name, target)
        expected, found = np.array(self.fingerprint), _probe(target)
        if expected.shape != found.shape or not (
            np.linalg.norm(found - expected) <= _TOLERANCE * np.linalg.norm(expected) + 1e-4
        ):
            raise ValueError(
                f"{name} must be made for this target; got weights for another model, "
                "with the same sizes but a different embedding"
            )


@standard_promotion
def hidden_state_shape(target: Model) -> jax.ShapeDtypeStruct:
    """The shape `[D]` and dtype of one hidden state."""
    output = jax.eval_shape(lambda token: target.forward(*causal_inputs(target, token)), _ONE_TOKEN)
    return jax.ShapeDtypeStruct(output.hidden.shape[2:], output.hidden.dtype)


def draft_dtype(target: Model) -> np.dtype:
    """The dtype of the target's hidden states, or float32 if weights cannot have that."""
    dtype = np.dtype(hidden_state_shape(target).dtype)
    return dtype if dtype.name in FLOAT_DTYPES else np.dtype(np.float32)


@standard_promotion
def _sizes(target: Model) -> tuple[int, int, int]:
    embedding = jax.eval_shape(lambda token: target.embed(token), _ONE_TOKEN)
    return target.vocab_size, hidden_state_shape(target).shape[0], embedding.shape[-1]


@standard_promotion
def _probe(target: Model) -> np.ndarray:
    ids = np.arange(_PROBED_IDS, dtype=np.int32) * target.vocab_size // _PROBED_IDS
    embeddings = np.asarray(target.embed(jnp.asarray(ids)), np.float64)
    return embeddings[:, :_PROBED_COLUMNS].ravel()
