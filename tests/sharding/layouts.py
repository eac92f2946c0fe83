"""The ways to spread a call over eight devices, and what its program sends between them."""

import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType

from jaxspec.checkpoints.weights import fill_weights
from jaxspec.models.network.sharding import weight_sharding, with_inputs_cut


class Layout(NamedTuple):
    """A mesh whose `data` axis splits the batch, and whose `model` axis splits the vocabulary."""

    kind: str  # "auto", "explicit" or "manual"
    data: int
    model: int

    def __str__(self):
        return f"{self.kind}-{self.data}x{self.model}"

    @property
    def mesh(self):
        kind = AxisType.Explicit if self.kind == "explicit" else AxisType.Auto
        return jax.make_mesh((self.data, self.model), ("data", "model"), axis_types=(kind, kind))

    def spec(self, array):
        """Arrays have the batch first, and the logits are the only floats with more axes."""
        if np.ndim(array) < 2 or not jax.numpy.issubdtype(array.dtype, np.floating):
            return P("data") if np.ndim(array) else P()
        return P("data", *[None] * (array.ndim - 2), "model" if self.model > 1 else None)

    def place(self, tree):
        return jax.tree.map(
            lambda x: jax.device_put(x, jax.NamedSharding(self.mesh, self.spec(x))), tree
        )

    def compile(self, function, *arguments):
        """`function(*arguments, vocab_axis=)` returns results by row, then ones `[B, V]`."""
        ids = "model" if self.model > 1 else None
        if self.kind == "manual":
            function = jax.shard_map(
                functools.partial(function, vocab_axis=ids),
                mesh=self.mesh,
                in_specs=jax.tree.map(self.spec, arguments),
                out_specs=(P("data"), P("data", ids)),
            )
        return jax.jit(function).lower(*self.place(arguments)).compile()

    def run(self, function, *arguments):
        return self.compile(function, *arguments)(*self.place(arguments))


AUTO, EXPLICIT, MANUAL = (Layout(kind, 2, 4) for kind in ("auto", "explicit", "manual"))


def split(model, layout, data_axis=None):
    """`model` as `load_model` would place it. Its weights may be shapes, and `layout` a mesh."""

    def place(name, weight):
        sharding = weight_sharding(name, model.config, getattr(layout, "mesh", layout), "model")
        sharding = with_inputs_cut(sharding, weight.shape, data_axis) if data_axis else sharding
        if isinstance(weight, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=sharding)
        return jax.device_put(weight, sharding)

    return fill_weights(model, place)


_COLLECTIVE = re.compile(
    r"= (.*?) (all-[\w-]+|collective-[\w-]+|reduce-scatter|send|recv)\((.*?)\)"
)
_DEFINITION = re.compile(r"(%[\w.-]+) = (\(.*?\)|\S+) ")


def traffic(compiled):
    """The number of elements in each operand and result of each collective, in order of size."""
    text = compiled.as_text()
    types = dict(_DEFINITION.findall(text))
    sizes = []
    for results, _, operands in _COLLECTIVE.findall(text):
        shapes = " ".join([results, *(types[name] for name in re.findall(r"%[\w.-]+", operands))])
        for shape in re.findall(r"\[([\d,]*)\]", shapes):
            sizes.append(math.prod(int(size) for size in shape.split(",") if size))
    return sorted(sizes)


def collectives(compiled):
    """The kind and the shape of each array that a device receives, in a GPU's program."""
    kinds = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute"
    return [
        (kind, tuple(int(size) for size in shape.split(",") if size))
        for results, kind in re.findall(rf"= (.*?) ({kinds})(?:-done)?\(", compiled.as_text())
        for shape in re.findall(r"\[([\d,]*)\]", results)
    ]
