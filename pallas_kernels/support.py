"""Where the kernels can run. Importing this does not load Mosaic GPU."""

import functools
import importlib
import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax

OLDEST_JAX, NEWEST_JAX = (0, 11, 2), (0, 12, 1)  # The kernels were checked on these.
MAX_VOCAB_SIZE = 2**20  # A block holds the summary of a row in its registers.
# Shared memory, of which a row kernel may take five words for each chunk, beside Mosaic's own.
_CHUNK, _BYTES_PER_CHUNK, _SCRATCH_BYTES = 128, 20, 2048
BARRIER_BYTES = 1024  # Room for a kernel's barriers, of 8 bytes each.
_WIDEST_VALUES = 256  # The sums of more would not fit an attention block's registers.

AMPERE, HOPPER = (8, 0), (9, 0)


class Gpu(NamedTuple):
    """What a kernel needs to know of an NVIDIA GPU."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int  # The most bytes that one block may have.
    clusters: bool

    @classmethod
    def of(cls, device: jax.Device) -> "Gpu | None":  # pyright: ignore[reportInvalidTypeForm]
        """None for any other kind of device. AMD's have a capability too, such as "gfx942"."""
        version = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
        if version is None:
            return None
        capability = int(version[1]), int(version[2])
        sizes = device.core_count, device.shared_memory_per_block_optin
        return cls(device.device_kind, capability, *sizes, clusters=capability >= HOPPER)

    @property
    def tested(self) -> bool:
        """Whether the test suite has run on a GPU of this capability."""
        return self.capability == HOPPER

    @property
    def has_wgmma(self) -> bool:
        """Hopper alone has these matrix products. Compiling one for another aborts the process."""
        return self.capability == HOPPER

    @property
    def max_vocab_size(self) -> int:
        """The longest row whose sums for each chunk fit a block."""
        chunks = (self.shared_memory - _SCRATCH_BYTES) // _BYTES_PER_CHUNK
        return min(_CHUNK << (chunks.bit_length() - 1), MAX_VOCAB_SIZE)

    def attention_sizes(self, head_dim: int) -> tuple[int, int]:
        """How many of a head's values an attention block takes, and for how many queries at most.

        It holds its queries and two tiles of 64 keys and values, or else one. No queries mean no
        room.
        """
        width = head_dim + -head_dim % 64
        for tiles, values in itertools.product((2, 1), range(min(width, _WIDEST_VALUES), 0, -64)):
            room = self.shared_memory - BARRIER_BYTES - tiles * 2 * 64 * (width + values)
            if width % values == 0 and (queries := min(room // (2 * width) // 16 * 16, 64)) > 0:
                return values, queries
        return width, 0


H100 = Gpu("NVIDIA H100", HOPPER, multiprocessors=132, shared_memory=227 * 1024, clusters=True)

# `with interpreting(True):` runs the kernels on the CPU, slowly, for tests.
interpreting = jax.make_user_context(default_value=False)
# `with assuming(gpu):` chooses and builds the kernels as if this machine had that GPU, for tests.
assuming = jax.make_user_context(default_value=None)


def target() -> Gpu:
    """The GPU to build for. Where there is none, Mosaic lowers for Hopper, and so do we."""
    return assuming.value or _local_gpus()[0] or H100


def obstacle(vocab_size: int) -> str | None:
    """Why no kernel can run here on rows of `vocab_size` tokens, or None if they can."""
    gpu = target()
    if not (interpreting.value or assuming.value):
        if None in _local_gpus():
            return _unsuited(jax.local_devices()[0].device_kind)
        if len({each.capability for each in _local_gpus() if each}) > 1:
            return "the kernels need GPUs of one generation; choose them by CUDA_VISIBLE_DEVICES"
    if gpu.capability < AMPERE:
        return _unsuited(gpu.name)
    if jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        return f"the kernels need JAX {oldest} or later, and this is {jax.__version__}"
    if jax.__version_info__ > NEWEST_JAX and (error := _lowering_error()):
        return (
            f"the kernels do not fit JAX {jax.__version__}, which is newer than they are: {error}"
        )
    if vocab_size > gpu.max_vocab_size:
        return f"the kernels take up to {gpu.max_vocab_size:,} tokens a row, not {vocab_size:,}"
    return None


@functools.cache
def _lowering_error() -> str | None:
    """The kernels use private names of Mosaic GPU, which any release of JAX may change."""

    def lower() -> None:
        importlib.import_module("pallas_kernels.probe").lower_kernels()

    # A new thread is outside the caller's trace, mesh and modes.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(lower).exception()
    return None if error is None else f"{error!r:.200}"


def _unsuited(name: str) -> str:
    return f"the kernels need an NVIDIA GPU from Ampere on, and this is {name}"


@functools.cache
def _local_gpus() -> tuple[Gpu | None, ...]:
    return tuple(map(Gpu.of, jax.local_devices()))
