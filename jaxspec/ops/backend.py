"""What `backend=` means on this machine, and the choice between a kernel and XLA.

`backend_info` tells users, and also whether a model's logits then keep their bits whatever the
batch, the drafter and the entry point.
"""

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxspec.core.checks import is_traced
from jaxspec.core.jax_utils.mesh import compiler_devices
from jaxspec.core.model import Model, causal_inputs
from jaxspec.core.protocols import ListsInexactParts, check_protocol, implements
from jaxspec.core.types import Backend, IntLike, PyTree
from pallas_kernels.support import interpreting, obstacle, target

P = ParamSpec("P")
T = TypeVar("T")

BACKENDS = ("auto", "xla", "pallas")
OPT_IN = "JAXSPEC_UNTESTED_GPU"

# A part of `jit`'s cache key, so a model that was traced with the kernels is traced again without.
_auto_means = jax.make_user_context(default_value="auto")


@dataclass(frozen=True)
class BackendInfo:
    """Which backend runs, and why.

    Attributes:
        name: `"pallas"` or `"xla"`.
        reason: A sentence for a person to read.
        bit_exact: For a model, whether a position's logits depend on nothing but the weights and
            the tokens before it. If not, `reason` says why. None if no model was asked about.
    """

    name: str
    reason: str
    bit_exact: bool | None = None


class KernelUnavailableError(ValueError):
    """`backend="pallas"` was asked for where it cannot run."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"backend='pallas' cannot run: {self.reason}. Use 'auto' or 'xla'."


def choose_backend(backend: Backend, *, vocab_size: IntLike = 1) -> BackendInfo:
    """What `backend` means here, for rows of `vocab_size` tokens. Raises if it cannot run."""
    backend = _in_scope(backend)
    if backend == "xla":
        return BackendInfo("xla", "it was asked for")
    if backend == "auto" and interpreting.value:
        return BackendInfo("xla", "the kernels' interpreter runs only when asked for")
    if reason := obstacle(int(vocab_size)):
        if backend == "pallas":
            raise KernelUnavailableError(reason)
        return BackendInfo("xla", reason)
    gpu = target()
    if gpu.tested:
        return BackendInfo("pallas", "the kernels support this device")
    untested = f"the kernels are untested on {gpu.name}"
    if backend == "pallas":
        return BackendInfo("pallas", f"it was asked for; {untested}")
    if _opted_in():
        return BackendInfo("pallas", f"{OPT_IN}=1 is set; {untested}")
    return BackendInfo("xla", f"{untested}; if `jaxspec check` passes, set {OPT_IN}=1")


def backend_scope(backend: Backend) -> AbstractContextManager[None]:
    """Inside this, `"auto"` means `"xla"` if `backend` does. It is how the choice reaches a model.

    `"pallas"` is not passed on: it would refuse every cache that the kernels do not take.
    """
    check_backend(backend)
    return _auto_means("xla" if backend == "xla" else _auto_means.value)


def insisting() -> AbstractContextManager[None]:
    """Inside this, `"auto"` means `"pallas"`: a model runs on the kernels alone, or raises."""
    return _auto_means("pallas")


def _in_scope(backend: Backend) -> Backend:
    """`backend`, or what the scope has made of `"auto"`."""
    check_backend(backend)
    return _auto_means.value if backend == "auto" else backend


def check_backend(backend: object) -> None:
    """Raises for an unknown name."""
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto', 'xla' or 'pallas'; got {backend!r}")


def on_cpu() -> bool:
    """Whether JAX computes on a CPU by default."""
    return jax.default_backend() == "cpu"


def is_partitioned(logits: PyTree) -> bool:
    """Whether the compiler may spread the logits over devices. It cannot split a kernel."""
    return compiler_devices(logits) > 1


def runs_unsplit_on_kernels(backend: Backend, logits: PyTree, vocab_size: int) -> bool:
    """Whether `backend` means the kernels for these logits, which the compiler does not spread."""
    on_kernels = choose_backend(backend, vocab_size=vocab_size).name == "pallas"
    return on_kernels and not is_partitioned(logits)


def _opted_in() -> bool:
    value = os.environ.get(OPT_IN) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"the environment variable {OPT_IN} must be 0 or 1; got {value!r}")
    return value == "1"


def choose(
    backend: Backend,
    kernel: Callable[P, T],
    twin: Callable[P, T],
    *,
    vocab_size: int = 1,
    needs: Mapping[str, bool] | None = None,
) -> Callable[P, T]:
    """`kernel` or `twin`, its XLA implementation: the one place that chooses between them.

    Their positional arguments are pytrees of arrays, and their keywords are static.

    Args:
        vocab_size: The length of the longest row, for a kernel that takes logits.
        needs: This kernel's own requirements: for each, words to follow "the kernel needs", and
            whether it is met. If one is not, `"auto"` takes the twin and `"pallas"` raises.
    """
    backend = _in_scope(backend)
    if choose_backend(backend, vocab_size=vocab_size).name == "xla":
        return twin
    if lacks := [need for need, met in (needs or {}).items() if not met]:
        if backend == "pallas":
            raise KernelUnavailableError(f"the kernel needs {' and '.join(lacks)}")
        return twin

    def run(*operands: P.args, **static: P.kwargs) -> T:
        fast, plain = functools.partial(kernel, **static), functools.partial(twin, **static)
        if backend == "auto":  # A machine with a GPU may still hold these arrays on its CPU.
            fast = functools.partial(lax.platform_dependent, cuda=fast, default=plain)
        return fast(*operands)

    return run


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
    """Why the model's logits may depend on more than its weights and the tokens, or None."""
    if not implements(model, ListsInexactParts):
        return "it has no inexact_parts() to vouch for it; try check_model(model, bitwise=True)"
    if parts := model.inexact_parts():
        return f"XLA orders the sums of {' and of '.join(parts)}"
    arrays = [x for x in jax.tree.leaves(model) if isinstance(x, jax.Array) and not is_traced(x)]
    if {device.platform for x in arrays for device in x.devices()} - {jax.default_backend()}:
        return "its weights are not on the GPU"

    def logits(model: Model) -> jax.Array:
        return model.head(model.forward(*causal_inputs(model, jnp.zeros((1, 1), "int32"))).hidden)

    try:
        with insisting():
            jax.eval_shape(logits, model)
    except KernelUnavailableError as error:
        return error.reason
    return None
