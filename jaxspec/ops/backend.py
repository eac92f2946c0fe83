"""What `backend=` means on this machine."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NoReturn

import jax

from jaxspec.core.mesh import compiler_devices
from jaxspec.core.types import Backend, IntLike, PyTree
from pallas_kernels.support import interpreting, obstacle, target

BACKENDS = ("auto", "xla", "pallas")
OPT_IN = "JAXSPEC_UNTESTED_GPU"

# A part of `jit`'s cache key, so a model that was traced with the kernels is traced again without.
_twins_only = jax.make_user_context(default_value=False)


@dataclass(frozen=True)
class BackendInfo:
    """Which backend runs ("pallas" or "xla"), and why."""

    name: str
    reason: str


class KernelUnavailableError(ValueError):
    """`backend="pallas"` was asked for where it cannot run."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"backend='pallas' cannot run: {self.reason}. Use 'auto' or 'xla'."


def backend_info(backend: Backend = "auto", *, vocab_size: IntLike = 1) -> BackendInfo:
    """Tells what `backend` means on this machine, for rows of `vocab_size` tokens.

    `"auto"` takes the kernels on a Hopper GPU. On other NVIDIA GPUs from Ampere on, it does so if
    the environment has `JAXSPEC_UNTESTED_GPU=1`, and `"pallas"` does in any case.

    Raises:
        ValueError: For an unknown name, or for "pallas" where the kernels cannot run.
    """
    check_backend(backend)
    if backend == "xla" or (backend == "auto" and _twins_only.value):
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
    return _twins_only(_twins_only.value or backend == "xla")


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


def _opted_in() -> bool:
    value = os.environ.get(OPT_IN) or "0"
    if value not in ("0", "1"):
        raise ValueError(f"the environment variable {OPT_IN} must be 0 or 1; got {value!r}")
    return value == "1"
