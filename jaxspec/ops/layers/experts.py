"""The three steps of a mixture of experts: choose them, multiply by each, and add their outputs."""

import functools

from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxspec.core.jax_utils.modes import jit
from jaxspec.core.types import Backend
from jaxspec.ops.layers.parts import Projection, Stream
from jaxspec.ops.layers.rowwise import (
    Cuts,
    kernels,
    product_needs,
    run_rowwise,
    weight_cuts,
    weight_needs,
)
from jaxspec.ops.layers.xla import experts as xla

_MOST_EXPERTS = 1024  # A warp holds a row's scores in its registers.
_BY_OUTPUTS = Cuts(weight_cuts(".o"), results="b*o")


@functools.partial(jit, static_argnames=("count", "renormalise", "dtype", "backend"), inline=True)
def route(
    scores: Float[Array, "*rows E"],
    in_use: Bool[Array, "*rows"] | None = None,
    *,
    count: int,
    renormalise: bool,
    dtype: DTypeLike,
    backend: Backend = "auto",
) -> tuple[Float[Array, "*rows K"], Int[Array, "*rows K"]]:
    """The shares of each row's best `count` experts, best first, and their indices.

    Args:
        scores: In float32. Of equal ones, the lower index wins.
        in_use: The rows whose results matter. The others may get any experts.
        renormalise: Whether the shares are a softmax over the chosen scores, and not over all.
        dtype: That of the experts. The kernel serves only those whose products have a kernel.
    """
    options = {"count": count, "renormalise": renormalise}
    needs = _needs(scores, dtype)
    return run_rowwise(
        backend,
        lambda rows, _: kernels().route(*rows, **options),
        lambda rows, _: xla.route(rows[0], **options),
        ((scores, in_use), ()),
        needs=needs | {f"at most {_MOST_EXPERTS} experts": scores.shape[-1] <= _MOST_EXPERTS},
        cuts=Cuts({}, results="b"),
    )


@functools.partial(jit, static_argnames="backend", inline=True)
def grouped_linear(
    inputs: Float[Array, "*rows #K I"],
    chosen: Int[Array, "*rows K"],
    experts: Projection,
    *,
    backend: Backend = "auto",
) -> Float[Array, "*rows K O"]:
    """`linear` with each row's `chosen` experts, in the dtype of `inputs`.

    Args:
        inputs: One for all of a row's experts, or one for each.
        chosen: No row may name an expert twice.
        experts: Its weight and its bias have the experts first. It has no norm.
    """
    return run_rowwise(
        backend,
        lambda rows, experts: kernels().grouped_linear(rows, experts, dtype=inputs.dtype),
        functools.partial(xla.grouped_linear, dtype=inputs.dtype),
        ((Stream(inputs, None), chosen), experts),
        needs=_needs(inputs, experts.weight.dtype, inputs.shape[-1]) | weight_needs(experts.weight),
        cuts=_BY_OUTPUTS,
    )


@functools.partial(jit, static_argnames="backend", inline=True)
def mix(
    terms: list[tuple[Array, Array]], residual: Array | None, *, backend: Backend = "auto"
) -> Array:
    """`residual` plus the sum of outputs times their shares, rounded once to the outputs' dtype.

    Args:
        terms: Pairs of float32 shares `[..., K]` and outputs `[..., K, D]`. `K` may differ.
    """
    outputs = terms[0][1]
    return run_rowwise(
        backend,
        lambda rows, _: kernels().mix(*rows, dtype=outputs.dtype),
        lambda rows, _: xla.mix(*rows, dtype=outputs.dtype),
        ((terms, residual), ()),
        needs=_needs(outputs, outputs.dtype, outputs.shape[-1]),
        cuts=Cuts({"terms": ("b", "b*o"), "residual": "b*o"}, "b*o", ("terms", "residual")),
    )


def _needs(rows: Array, dtype: DTypeLike, width: int = 8) -> dict[str, bool]:
    return product_needs(dtype, width) | {"at least one row": rows.size > 0}
