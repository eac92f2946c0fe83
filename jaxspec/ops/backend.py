"""The choice between the Pallas kernels and their XLA twins."""

from dataclasses import dataclass
from typing import Any

from jaxspec.core.mesh import compiler_devices
from pallas_kernels.support import interpreting, obstacle

BACKENDS = ("auto", "xla", "pallas")


@dataclass(frozen=True)
class BackendInfo:
    """Which backend runs ("pallas" or "xla"), and why."""

    name: str
    reason: str


def backend_info(backend: Any = "auto", *, vocab_size: int = 1) -> BackendInfo:
    """Tells what `backend` means on this machine, for rows of `vocab_size` tokens.

    Raises:
        ValueError: For an unknown name, or for "pallas" where the kernels cannot run.
    """
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"backend must be 'auto', 'xla' or 'pallas'; got {backend!r}")
    if backend == "xla":
        return BackendInfo("xla", "it was asked for")
    if backend == "auto" and interpreting.value:
        return BackendInfo("xla", "the kernels' interpreter runs only when asked for")
    reason = obstacle(vocab_size)
    if reason is None:
        return BackendInfo("pallas", "the kernels support this device")
    if backend == "pallas":
        raise ValueError(f"backend='pallas' cannot run: {reason}. Use 'auto' or 'xla'.")
    return BackendInfo("xla", reason)


def is_partitioned(logits: Any) -> bool:
    """Whether the compiler may spread the logits over devices. It cannot split a kernel."""
    return compiler_devices(logits) > 1
