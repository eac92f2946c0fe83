"""Whether a model's logits keep their bits, whatever the batch, the drafter and the entry point."""

import jax
import jax.numpy as jnp

from jaxspec.core.checks import is_traced
from jaxspec.core.model import Model, causal_inputs
from jaxspec.core.protocols import ListsInexactParts, check_protocol, implements
from jaxspec.core.types import Backend, IntLike
from jaxspec.ops.backend import BackendInfo, KernelUnavailableError, choose_backend, insisting


def backend_info(
    backend: Backend = "auto", *, vocab_size: IntLike = 1, model: Model | None = None
) -> BackendInfo:
    """Tells what `backend` means on this machine, for rows of `vocab_size` tokens or for a `model`.

    `"auto"` takes the kernels on a Hopper GPU. On other NVIDIA GPUs from Ampere on, it does so if
    the environment has `JAXSPEC_UNTESTED_GPU=1`, and `"pallas"` does in any case.

    Raises:
        ValueError: For an unknown name, or for "pallas" where the kernels cannot run.
    """
    if model is None:
        return choose_backend(backend, vocab_size=vocab_size)
    check_protocol("model", model, Model)
    info = choose_backend(backend, vocab_size=max(model.vocab_size, int(vocab_size)))
    if info.name == "xla":
        return BackendInfo(info.name, info.reason, bit_exact=False)
    if loss := _loss_of_bits(model):
        return BackendInfo(info.name, f"{info.reason}, but the model's bits vary: {loss}", False)
    return BackendInfo(info.name, info.reason, bit_exact=True)


def _loss_of_bits(model: Model) -> str | None:
    """Why they may depend on more than the weights and the tokens, or None."""
    if not implements(model, ListsInexactParts):
        return "it has no inexact_parts() to vouch for it; try check_model(model, bitwise=True)"
    if parts := model.inexact_parts():
        return f"XLA orders the sums of {' and of '.join(parts)}"
    for weight in jax.tree.leaves(model):
        if isinstance(weight, jax.Array) and not is_traced(weight):
            if {device.platform for device in weight.devices()} != {jax.default_backend()}:
                return "its weights are not on the GPU"
            if not weight.is_fully_replicated:
                return "its weights are cut between devices, which order their sums as they like"

    def logits(model: Model) -> jax.Array:
        return model.head(model.forward(*causal_inputs(model, jnp.zeros((1, 1), "int32"))).hidden)

    try:
        with insisting():
            jax.eval_shape(logits, model)
    except KernelUnavailableError as error:
        return error.reason
    return None
