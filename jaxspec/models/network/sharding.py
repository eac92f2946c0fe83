"""Tensor parallelism: which axis of each weight is cut between the devices of a mesh."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TypeVar, cast

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxspec.core.checks import is_traced
from jaxspec.core.jax_utils.mesh import (
    axis_names,
    call_on_automatic_axes,
    compiler_devices,
    mesh_of,
    spec_of,
    whole_rows,
)
from jaxspec.core.types import PyTree
from jaxspec.models.network.config import TransformerConfig
from jaxspec.models.network.layer_config import AttentionConfig, DeltaNetConfig, ExpertsConfig

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., object])
_KINDS = "weight", "bias"


def check_mesh(mesh: object, axis: object, data_axis: object = None) -> None:
    """Raises unless `mesh` is a mesh with an axis named `axis`, and another for any `data_axis`."""
    if mesh is None:
        raise ValueError(f"data_axis needs a mesh; got {data_axis!r} without one")
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or None; got {type(mesh).__name__}")
    if axis not in mesh.axis_names:
        raise ValueError(f"mesh_axis must be one of the mesh's, {mesh.axis_names}; got {axis!r}")
    others = tuple(name for name in mesh.axis_names if name != axis)
    if data_axis not in (None, *others):
        raise ValueError(f"data_axis must be None or one of {others}; got {data_axis!r}")


def weight_sharding(name: str, config: TransformerConfig, mesh: Mesh, axis: str) -> NamedSharding:
    """Cuts every matrix by its outputs: a mixer's first by heads, and the embeddings by ids.

    No sum is then split between devices, so the kernels give the bits of one device. A part whose
    count the axis does not divide is replicated.
    """
    cut = _cut_of(name, config)
    if cut is None or cut[0] % mesh.shape[axis]:
        return NamedSharding(mesh, PartitionSpec())
    return NamedSharding(mesh, PartitionSpec(*[None] * cut[1], axis))


def with_inputs_cut(sharding: NamedSharding, shape: tuple[int, ...], axis: str) -> NamedSharding:
    """A trainer's layout: a matrix is also cut by its inputs, and gathered for each use."""
    if len(shape) < 2 or len(sharding.spec) == len(shape) or shape[-1] % sharding.mesh.shape[axis]:
        return sharding
    whole = [None] * (len(shape) - len(sharding.spec) - 1)
    return sharding.update(spec=PartitionSpec(*sharding.spec, *whole, axis))


def gathered(weights: T) -> T:
    """Undoes `with_inputs_cut` under `jit`. Else XLA may split sums, and gather the batch."""

    def gather(weight: jax.Array) -> jax.Array:
        if weight.ndim < 2 or not is_traced(weight):
            return weight
        # Without the barrier, XLA would keep the gathered weight for its later uses too.
        return whole_rows(jax.lax.optimization_barrier(weight))

    return jax.tree.map(gather, weights) if compiler_devices(weights) > 1 else weights


def with_head_gathered(model: T) -> T:
    """For many calls of a `Transformer`'s head. Any other model stays as it is."""
    if (config := transformer_config(model)) is None:
        return model
    head = jax.tree_util.GetAttrKey("embedding" if config.tied_head else "unembedding")
    return jax.tree.map_with_path(lambda path, x: gathered(x) if path[0] == head else x, model)


def transformer_config(model: object) -> TransformerConfig | None:
    """The config of a `Transformer`, whose layout this module knows. None for any other model."""
    config = getattr(model, "config", None)
    return config if isinstance(config, TransformerConfig) else None


def output_axis(
    specs: Mapping[str, PartitionSpec], config: TransformerConfig, mesh: Mesh
) -> str | None:
    """The axis that most of the named weights' outputs are cut along, if any are."""
    counts: Counter[str] = Counter()
    for name, spec in specs.items():
        if (cut := _cut_of(name, config)) and cut[1] < len(spec):
            counts.update(axis_names(spec[cut[1]]))
    # A tie goes to the mesh's later axis, whose devices are nearest to one another.
    return max(reversed(mesh.axis_names), key=counts.__getitem__) if counts else None


def _cut_of(name: str, config: TransformerConfig) -> tuple[int, int] | None:
    name = re.sub(r"\.(values|scales|source)$", "", name)  # The parts of a quantised weight.
    if not name.startswith("layers."):
        tables = "embedding", "unembedding", "layer_inputs.embedding"
        return (config.vocab_size, 0) if name in tables else None
    _, layer, name = name.split(".", 2)
    return _layer_cuts(config.mixer(int(layer)), config.mlp(int(layer)), config.width).get(name)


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
        mesh = mesh_of((embedding, arguments))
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
