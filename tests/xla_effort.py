"""Has XLA compile for a CPU quickly, not well: most tests compile much and run it briefly."""

import contextlib
import os

import jax

# Without the MLIR emitters compiling takes a third as long. JAX 0.12 ignores the request.
FLAGS = (
    "--xla_backend_extra_options="
    "xla_cpu_disable_new_fusion_emitters=true,xla_cpu_disable_tiled_emitter=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


def compile_quickly():
    """For this process, where JAX must not have started, and for those that it starts."""
    os.environ["XLA_FLAGS"] = f"{FLAGS} {os.environ.get('XLA_FLAGS', '').removeprefix(FLAGS)}"
    if jax.default_backend() == "cpu":
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        jax.config.update("jax_disable_most_optimizations", True)


@contextlib.contextmanager
def optimising():
    """Turns LLVM's optimisations back on, for what has not been compiled yet."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
