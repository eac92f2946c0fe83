"""Where the kernels can run. Importing this does not load Mosaic GPU."""

import jax

OLDEST_JAX = (0, 11, 2)
MAX_VOCAB_SIZE = 2**20  # A block holds the summary of a row in its registers.
ATTENTION_TILE = 64  # Attention reads this many slots of a cache at a time.

# `with interpreting(True):` runs the kernels on the CPU, slowly, for tests.
interpreting = jax.make_user_context(default_value=False)


def obstacle(vocab_size: int) -> str | None:
    """Why the kernels cannot run here, or None if they can."""
    device = jax.local_devices()[0]
    if not interpreting.value and getattr(device, "compute_capability", None) != "9.0":
        return f"the kernels need a Hopper GPU (H100, H200), and this is {device.device_kind}"
    if jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        return f"the kernels need JAX {oldest} or later, and this is {jax.__version__}"
    if vocab_size > MAX_VOCAB_SIZE:
        return f"the kernels take up to {MAX_VOCAB_SIZE:,} tokens a row, not {vocab_size:,}"
    return None
