"""The ways to spread a call over eight devices, and what its program sends between them."""

import functools
import math
import re
from typing import NamedTuple

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType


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
