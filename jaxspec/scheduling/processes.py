"""What the processes of `jax.distributed` tell one another, so that they all decide alike."""

from collections.abc import Iterable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.core.types import PyTree

_FEWEST_BYTES = 2**12


def from_each_process(devices: Iterable[PyTree], value: PyTree) -> list[PyTree]:
    """The `value` of each process that has one of `devices`. All of them must make this call.

    Args:
        value: Lists, and dicts with string keys, of numbers, strings, None and NumPy arrays.
    """
    one_each = {each.process_index: each for each in sorted(devices, key=lambda each: each.id)}
    if len(one_each) == 1:
        return [value]
    from flax import serialization  # `import jaxspec` does not load Flax.

    mesh = Mesh([*one_each.values()], "processes")
    message = np.frombuffer(serialization.msgpack_serialize([value]), np.uint8)
    sizes = _gathered(mesh, np.array([len(message)], np.int32))[:, 0]
    room = max(1 << int(sizes.max()).bit_length(), _FEWEST_BYTES)  # Each size compiles.
    messages = _gathered(mesh, np.pad(message, (0, room - len(message))))
    return [
        serialization.msgpack_restore(message[:size].tobytes())[0]
        for message, size in zip(messages, sizes, strict=True)
    ]


def _gathered(mesh: Mesh, row: np.ndarray) -> np.ndarray:
    by_process = NamedSharding(mesh, PartitionSpec("processes"))
    with jax.set_mesh(mesh):
        rows = jax.make_array_from_callback((mesh.size, len(row)), by_process, lambda _: row[None])
        return jax.device_get(_replicated(rows))


_replicated = jax.jit(lambda rows: rows, out_shardings=PartitionSpec())
