"""Where a scheduler's weights and caches lie on a mesh, and how weights get there."""

import functools
from collections.abc import Sequence
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxspec.checkpoints.weights import named_weights
from jaxspec.core.jax_utils.mesh import axis_names
from jaxspec.core.model import Model
from jaxspec.core.types import PyTree
from jaxspec.models.network.sharding import output_axis, transformer_config, weight_sharding

T = TypeVar("T")


def devices_of(tree: PyTree) -> set[PyTree]:
    """Where the arrays of a model are, or the default device if it has none."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    # JAX moves uncommitted arrays to where the committed ones are.
    array = max(arrays or [jnp.zeros(())], key=lambda array: (array.committed, array.size))
    return array.sharding.device_set


def mesh_under(model: Model) -> Mesh | None:
    """The mesh of the model's weights, or else that in force, if it has several devices."""
    meshes = [each.mesh for each in map(_sharding_of, jax.tree.leaves(model)) if each]
    meshes = [mesh for mesh in [*meshes, jax.sharding.get_mesh()] if mesh.size > 1]
    return cast(Mesh, meshes[0]) if meshes else None


class Slices:
    """A mesh, cut along its data axes into one smaller mesh for each replica of a model.

    A data axis is one that cuts no weight of the model. For a `Transformer` it is any axis but the
    one that cuts outputs, so a trainer's layout, which cuts inputs too, has the same slices.

    Attributes:
        meshes: Each slice's. They have all the names of the whole mesh, as automatic axes.
        specs: How each leaf of the model is cut within a slice.
    """

    def __init__(self, mesh: Mesh, model: Model) -> None:
        automatic = (AxisType.Auto,) * len(mesh.axis_names)
        self.mesh = mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=automatic)
        model = jax.tree.map(lambda leaf: leaf, model)  # A `Flattened` has no names.
        weights = named_weights(model)
        specs = {name: _spec_of(weight) for name, weight in weights.items()}
        if config := transformer_config(model):
            axis = output_axis(specs, config, mesh)
            self._model_axes = axis_names(axis)
            for name in specs:
                if axis and ".lora." not in name:  # Adapters are cut as their projections were.
                    specs[name] = weight_sharding(name, config, mesh, axis).spec
        elif any(isinstance(weight, jax.Array) for weight in weights.values()):
            self._model_axes = {n for spec in specs.values() for x in spec for n in axis_names(x)}
        else:  # Its weights are in a closure, and may lie on all devices.
            self._model_axes = set(mesh.axis_names)
        self.specs = [*map(self._within_slice, specs.values())]
        blocks = [mesh.devices]
        for place, (name, size) in enumerate(mesh.shape.items()):
            if name not in self._model_axes:
                blocks = [part for block in blocks for part in np.split(block, size, place)]
        self.meshes = [Mesh(block, mesh.axis_names, axis_types=automatic) for block in blocks]

    def spread(self, model: Model, others: T, meshes: Sequence[Mesh]) -> list[tuple[Model, T]]:
        """A model of any layout, and what goes with it, on each of some slices.

        Arrays that the two share are moved once. Every process must make this call.
        """
        leaves, structure = jax.tree.flatten((model, others))
        moved: dict[int, list[PyTree]] = {}
        for index, leaf in enumerate(leaves):
            if id(leaf) not in moved:
                spec = self.specs[index] if index < len(self.specs) else None
                moved[id(leaf)] = self.move(leaf, meshes, spec)
        return [structure.unflatten(moved[id(x)][i] for x in leaves) for i in range(len(meshes))]

    def move(
        self, leaf: PyTree, meshes: Sequence[Mesh], spec: PartitionSpec | None = None
    ) -> list[PyTree]:
        """A leaf on each of `meshes`. By default it keeps its cuts along the model's axes.

        It goes from device to device, where `jax.device_put` may take it through the host. A device
        that has its part already keeps that buffer.
        """
        if not isinstance(leaf, jax.Array):
            return [leaf] * len(meshes)
        source = _sharding_of(leaf)
        is_here = source and _in_order(source.mesh) == _in_order(self.mesh)
        if spec is None:
            spec = self._within_slice(_spec_of(leaf)) if is_here else PartitionSpec()
        with jax.set_mesh(None):
            if source and not source.is_fully_replicated:
                wanted = NamedSharding(self.mesh, spec) if is_here else source.update(spec=())
                if not source.is_equivalent_to(wanted, leaf.ndim):
                    leaf = _resharding(wanted)(leaf)
            copies = [_from_shards(leaf, NamedSharding(mesh, spec)) for mesh in meshes]
        # So that devices hold no more than one whole weight at a time, on its way.
        return copies if is_here else jax.block_until_ready(copies)

    def _within_slice(self, spec: PartitionSpec) -> PartitionSpec:
        def kept(entry: PyTree) -> tuple[str, ...]:
            names = entry if isinstance(entry, tuple) else (entry,)
            return tuple(name for name in names if name in self._model_axes)

        return PartitionSpec(*(kept(entry) or None for entry in spec))


def off_mesh(model: PyTree, old: PyTree) -> PyTree:
    """`model`; but if it lies on several devices and `old` on one, a copy on that one."""
    if len(devices_of(model)) == 1 or len(devices := devices_of(old)) > 1:
        return model
    slices = Slices(Mesh([*devices], "one"), old)

    def move(leaf: PyTree) -> PyTree:
        (copy,) = slices.move(leaf, slices.meshes, PartitionSpec())
        return copy.addressable_data(0) if isinstance(copy, jax.Array) else copy

    return jax.tree.map(move, model)


def cut_by_heads(cache: T, mesh: Mesh) -> T:
    """Under `jit`, lays out pools or recurrent states on a slice."""
    axes = tuple(name for name, size in mesh.shape.items() if size > 1)

    def cut(path: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
        place = 2 if getattr(path[-1], "name", None) == "channels" else 1
        is_cut = leaf.ndim > 2 and leaf.shape[place] % mesh.size == 0
        spec = PartitionSpec(*[None] * place, axes) if is_cut else PartitionSpec()
        return jax.lax.with_sharding_constraint(leaf, NamedSharding(mesh, spec))

    return jax.tree.map_with_path(cut, cache)


def _from_shards(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Each device takes its own shard of `array` if that fits, or else a part of a whole copy."""
    held = {shard.device: shard.data for shard in array.addressable_shards}
    if not held:
        raise ValueError(
            f"every process must hold a part of each array; got one on {array.sharding.device_set}"
        )
    shape, parts = sharding.shard_shape(array.shape), []
    for device, index in sharding.addressable_devices_indices_map(array.shape).items():
        data = held.get(device, next(iter(held.values())))
        parts.append(jax.device_put(data if data.shape == shape else data[index], device))
    return jax.make_array_from_single_device_arrays(array.shape, sharding, parts)


def _in_order(mesh: PyTree) -> list[PyTree]:
    return [*mesh.devices.flat]


@functools.cache
def _resharding(sharding: NamedSharding) -> jax.stages.Wrapped:
    return jax.jit(lambda array: array, out_shardings=sharding)


def _sharding_of(leaf: PyTree) -> NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _spec_of(leaf: PyTree) -> PartitionSpec:
    return sharding.spec if (sharding := _sharding_of(leaf)) else PartitionSpec()
