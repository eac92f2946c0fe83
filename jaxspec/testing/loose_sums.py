"""Finds a model's first sum that is left to XLA, whose order of addition depends on shapes."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxspec.core.model import Model, causal_inputs
from jaxspec.ops.backend import KernelUnavailableError, insisting

_SUMS = ("dot_general", "reduce_sum", "cumsum", "conv_general_dilated", "ragged_dot_general")


def first_loose_sum(model: Model) -> str:
    """A sentence that says where the model first computes a sum outside the kernels."""

    def logits(model: Model, tokens: jax.Array) -> jax.Array:
        return model.head(model.forward(*causal_inputs(model, tokens)).hidden)

    try:
        with insisting():
            program = jax.make_jaxpr(logits)(model, jnp.zeros((2, 2), jnp.int32))
    except KernelUnavailableError as error:
        return f"A product, a norm or attention runs in XLA: {error.reason}"
    if (first := next(_loose_sums(program.jaxpr), None)) is None:
        return "Every sum runs on the kernels, so look for operations that XLA may fuse"
    place = source_info_util.summarize(first.source_info)
    return f"The first sum that XLA orders is the {first.primitive.name} at {place}"


def _loose_sums(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in _SUMS:
            if jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):  # pyright: ignore
                yield equation
        elif not str(equation.params.get("name")).startswith("jaxspec_"):
            for inner in jaxprs_in_params(equation.params):
                yield from _loose_sums(inner)
