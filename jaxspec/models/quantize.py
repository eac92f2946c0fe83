"""Stores a `Transformer`'s weights, and optionally its cache, in int8."""

import dataclasses
from collections.abc import Iterator

import jax
from flax import nnx

from jaxspec.core.checks import flag
from jaxspec.core.jax_utils.modes import jit
from jaxspec.models.network.lora import projections_of
from jaxspec.models.network.quantized import ModelWeight, QuantizedWeight, RoundedWeight
from jaxspec.models.network.transformer import Transformer
from jaxspec.ops.layers.quantized import to_int8

# These are small, and a router's rounding would change which experts run.
_KEPT = ".router", ".shared_gate"


def quantize(model: Transformer, *, cache: bool = False, trainable: bool = False) -> Transformer:
    """A model whose products have int8 weights, with a scale for each output. It is pure.

    The head is among them, and with it a tied embedding. Other embeddings, norms, biases, routers
    and adapters stay as they are, and so do weights that were loaded in 8 or 4 bits.

    Args:
        model: A `Transformer`. It is left as it is.
        cache: Whether keys and values are int8 too, with a scale for each token and head.
        trainable: Whether the result holds the given weights, rounds them in each forward pass, and
            passes them the gradient straight through. Both forms compute the same bits. Without
            this, a gradient for the weights raises `TypeError`; adapters still train.
    """
    if not isinstance(model, Transformer):
        raise TypeError(f"model must be a Transformer; got {type(model).__name__}")
    cache, trainable = flag("cache", cache), flag("trainable", trainable)
    result = _trainable(model) if trainable else _in_int8(model)
    result.config = dataclasses.replace(model.config, int8_cache=cache)
    return result


@jit
def _in_int8(model: Transformer) -> Transformer:
    model = jax.tree.map(lambda weight: weight, model)
    for module, name, weight in _weights_of_products(model):
        if not isinstance(weight, QuantizedWeight):
            setattr(module, name, QuantizedWeight(to_int8(_source(weight)[...])))
    return model


def _trainable(model: Transformer) -> Transformer:
    model = jax.tree.map(lambda weight: weight, model)
    for module, name, weight in _weights_of_products(model):
        if isinstance(weight, QuantizedWeight):
            raise ValueError(
                "trainable=True needs weights that are not quantised yet; pass the original "
                "model, or load this one with widen=True"
            )
        setattr(module, name, RoundedWeight(_source(weight)))
    return model


def _weights_of_products(model: Transformer) -> Iterator[tuple[nnx.Module, str, ModelWeight]]:
    """Each weight to quantise, after the module that holds it and its name there."""
    for path, projection in projections_of(model).items():
        if not path.endswith(_KEPT):
            yield projection, "weight", projection.weight
    head = "embedding" if model.unembedding is None else "unembedding"
    yield model, head, getattr(model, head)


def _source(weight: nnx.Param | RoundedWeight) -> nnx.Param:
    return weight.source if isinstance(weight, RoundedWeight) else weight
