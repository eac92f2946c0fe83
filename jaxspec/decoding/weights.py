"""Notices when a model's weights are updated in place, which makes its caches stale."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.model import Model
from jaxspec.core.types import PyTree

_MUTABLE = np.ndarray, jax.Ref
_MIXERS = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32)


class _Seen(NamedTuple):
    """One weight, as it last was.

    Attributes:
        value: Gives the weight if that is immutable and still alive. It keeps no array alive.
        checksum: None until the weight is first replaced, so most models never pay for one.
    """

    value: Callable[[], object]
    checksum: Array | None

    @staticmethod
    def of(leaf: PyTree, checksum: bool) -> "_Seen":
        if isinstance(leaf, _MUTABLE):
            return _Seen(lambda: None, _checksum(leaf).block_until_ready())
        value = weakref.ref(leaf) if isinstance(leaf, jax.Array) else lambda: leaf
        return _Seen(value, _checksum(leaf) if checksum else None)


class WeightWatch:
    """Follows the weights of a model that is `flattened`, and so quick to read.

    An optimizer puts new arrays in a model's variables. But so does any call of `nnx.jit`, and a
    NumPy array or a `Ref` changes without being replaced. Checksums tell those cases apart.

    Attributes:
        version: It grows by one whenever `has_changed` finds a change.
    """

    def __init__(self, model: Model, version: int = 0) -> None:
        self._model, self.version = model, version
        self._seen = [_Seen.of(leaf, checksum=False) for leaf in jax.tree.leaves(model)]

    def has_changed(self) -> bool:
        """Whether any weight may have another value than at the last call."""
        now = [
            seen if seen.value() is leaf else _Seen.of(leaf, checksum=True)
            for seen, leaf in zip(self._seen, jax.tree.leaves(self._model), strict=True)
        ]
        pairs = zip(self._seen, now, strict=True)
        checksums = [(old.checksum, new.checksum) for old, new in pairs if old is not new]
        has_changed = any(old != new for old, new in jax.device_get(checksums))
        self.version += has_changed  # First, so that Ctrl-C cannot hide a change.
        self._seen = now
        return has_changed


@jit_on_mesh()
def _checksum(leaf: PyTree) -> UInt32[Array, ""]:
    values = jnp.atleast_1d(leaf[...])
    if jnp.issubdtype(values.dtype, jax.dtypes.prng_key):
        values = jax.random.key_data(values)
    words = (values if values.itemsize >= 4 else jnp.float32(values)).view(jnp.uint32)
    words ^= jnp.arange(words.size, dtype=jnp.uint32).reshape(words.shape) * _MIXERS[0]
    for mixer in _MIXERS[1:]:
        words = (words ^ words >> 16) * mixer
    return jnp.sum(words ^ words >> 16, dtype=jnp.uint32)
