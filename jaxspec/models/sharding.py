"""Tensor parallelism: which axis of each weight is cut between the devices of a mesh."""

from typing import Any

from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.models.config import TransformerConfig


def check_mesh(mesh: Any, axis: Any) -> None:
    """Raises unless `mesh` is a mesh with an axis named `axis`."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or None; got {type(mesh).__name__}")
    if axis not in mesh.axis_names:
        raise ValueError(f"mesh_axis must be one of the mesh's, {mesh.axis_names}; got {axis!r}")


def weight_sharding(name: str, config: TransformerConfig, mesh: Mesh, axis: str) -> NamedSharding:
    """Cuts attention by heads, the MLP by inner units and the embeddings by ids.

    Each half of a layer then ends in one sum across devices. A part whose count the axis does not
    divide is replicated.
    """
    cuts = {
        "embedding": (config.vocab_size, PartitionSpec(axis)),
        "unembedding": (config.vocab_size, PartitionSpec(axis)),
        "attention.qkv.weight": (config.num_kv_heads, PartitionSpec(axis)),
        "attention.qkv.bias": (config.num_kv_heads, PartitionSpec(axis)),
        "attention.output.weight": (config.num_kv_heads, PartitionSpec(None, axis)),
        "mlp.up.weight": (config.mlp_width, PartitionSpec(axis)),
        "mlp.up.bias": (config.mlp_width, PartitionSpec(axis)),
        "mlp.down.weight": (config.mlp_width, PartitionSpec(None, axis)),
    }
    part = name.split(".", 2)[-1] if name.startswith("layers.") else name
    count, spec = cuts.get(part, (0, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec() if count % mesh.shape[axis] else spec)
