"""What `backend=` means on this machine."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NoReturn

import jax

from jaxspec.core.jax_utils.mesh import compiler_devices
from jaxspec.core.types import Backend, IntLike, PyTree
from pallas_kernels.support import interpreting, obstacle, target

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
    backend = in_scope(backend)
    if backend == "xla":
        return BackendInfo("xla", "it was asked for")
    if backend == "auto" and interpreting.value:
        return BackendInfo("xla", "the kernels' interpreter runs only when asked for")
    if reason := obstacle(int(vocab_size)):
        return refuse(reason) if backend == "pallas" else BackendInfo("xla", reason)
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


def in_scope(backend: Backend) -> Backend:
    """`backend`, or what the scope has made of `"auto"`."""
    check_backend(backend)
    return _auto_means.value if backend == "auto" else backend


def check_backend(backend: object) -> None:
    """Raises for an unknown name."""
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto', 'xla' or 'pallas'; got {backend!r}")


def refuse(reason: str) -> NoReturn:
    """Raises, for a call that asked for the kernels."""
    raise KernelUnavailableError(reason)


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
