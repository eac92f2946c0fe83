"""Tensor parallelism: which axis of each weight is cut between the devices of a mesh."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.core.jax_utils.mesh import call_on_automatic_axes, spec_of
from jaxspec.core.types import PyTree
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig, DeltaNetConfig, ExpertsConfig

Method = TypeVar("Method", bound=Callable[..., object])
_KINDS = "weight", "bias"


def check_mesh(mesh: object, axis: object) -> None:
    """Raises unless `mesh` is a mesh with an axis named `axis`."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or None; got {type(mesh).__name__}")
    if axis not in mesh.axis_names:
        raise ValueError(f"mesh_axis must be one of the mesh's, {mesh.axis_names}; got {axis!r}")


def weight_sharding(name: str, config: TransformerConfig, mesh: Mesh, axis: str) -> NamedSharding:
    """Cuts every matrix by its outputs: a mixer's first by heads, and the embeddings by ids.

    No sum is then split between devices, so the kernels give the bits of one device. A part whose
    count the axis does not divide is replicated.
    """
    if name.startswith("layers."):
        _, layer, name = name.split(".", 2)
        cuts = _layer_cuts(config.mixer(int(layer)), config.mlp(int(layer)), config.width)
    else:
        tables: list[str] = ["embedding", "unembedding", "layer_inputs.embedding"]
        cuts = dict.fromkeys(tables, (config.vocab_size, 0))
    if name not in cuts or cuts[name][0] % mesh.shape[axis]:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * cuts[name][1], axis))


def _layer_cuts(
    mixer: AttentionConfig | DeltaNetConfig, mlp: int | ExpertsConfig, width: int
) -> dict[str, tuple[int, int]]:
    """For each weight that is cut, the number of units that must stay whole, and their axis."""

    def pair(first: str, last: str, units: int, axis: int = 0) -> dict[str, tuple[int, int]]:
        counts = {first: units, last: width}
        return {f"{name}.{kind}": (counts[name], axis) for name in counts for kind in _KINDS}

    if isinstance(mixer, AttentionConfig):
        cuts = pair("attention.qkv", "attention.output", mixer.num_kv_heads)
        cuts |= pair("attention.gate", "attention.output", mixer.num_kv_heads)
    else:
        cuts = pair("delta_net.inputs", "delta_net.output", mixer.num_key_heads)
        cuts["delta_net.convolution"] = (mixer.num_key_heads, 0)
    if not isinstance(mlp, ExpertsConfig):
        return cuts | pair("mlp.up", "mlp.down", mlp)
    cuts |= pair("experts.up", "experts.down", mlp.width, axis=1)
    return cuts | pair("experts.shared.up", "experts.shared.down", mlp.shared_width)


def partitioned_by_xla(method: Method) -> Method:
    """Lets a model's method run on a mesh with explicit axes, by making them automatic inside.

    Its results are split along the batch as its arguments are, and logits by ids as the head is.
    """

    @functools.wraps(method)
    def run(model: PyTree, *arguments: PyTree, **options: PyTree) -> PyTree:
        embedding = jax.tree.leaves(model.embedding)[0]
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
