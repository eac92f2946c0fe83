"""Tensor parallelism: which axis of each weight is cut between the devices of a mesh."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.core.mesh import call_on_automatic_axes, spec_of
from jaxspec.core.types import PyTree
from jaxspec.models.network.config import TransformerConfig

Method = TypeVar("Method", bound=Callable[..., object])


def check_mesh(mesh: object, axis: object) -> None:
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


def partitioned_by_xla(method: Method) -> Method:
    """Lets a model's method run on a mesh with explicit axes, by making them automatic inside.

    Its results are split along the batch as its arguments are, and logits by ids as the head is.
    """

    @functools.wraps(method)
    def run(model: PyTree, *arguments: PyTree, **options: PyTree) -> PyTree:
        embedding = model.embedding.get_raw_value()
        mesh = jax.typeof(embedding).sharding.mesh
        if not mesh.explicit_axes:
            return method(model, *arguments, **options)
        arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
        rows = next(filter(None, (spec_of(array)[0] for array in arrays if array.ndim)), None)
        ids = spec_of(embedding)[0] if method.__name__ == "head" else None

        def lay_out(result: jax.Array) -> jax.Array:
            spec = [rows, *[None] * (result.ndim - 1)]
            if ids not in spec:
                spec[-1] = ids
            return jax.reshard(result, PartitionSpec(*spec))

        def inner(*arrays: PyTree) -> PyTree:
            results = call_on_automatic_axes(mesh, functools.partial(method, **options), *arrays)
            return jax.tree.map(lay_out, results)

        with jax.sharding.use_abstract_mesh(mesh):
            return jax.jit(inner)(model, *arguments)

    return cast(Method, run)
