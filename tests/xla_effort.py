"""Has XLA compile for a CPU quickly, not well: most tests compile much and run it briefly."""

import contextlib
import os
from importlib.metadata import entry_points

import jax

FLAGS = (
    # Without the MLIR emitters, compiling takes a third as long. JAX 0.12 ignores the request.
    "--xla_backend_extra_options="
    "xla_cpu_disable_new_fusion_emitters=true,xla_cpu_disable_tiled_emitter=true "
    "--xla_cpu_parallel_codegen_split_count=1 "
    # What `optimising` falls back to.
    "--xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
)


def compile_quickly():
    """For this process, where JAX must not have started, and for those that it starts."""
    if entry_points(group="jax_plugins"):  # A GPU's compiler reads some of the same flags.
        return
    os.environ["XLA_FLAGS"] = f"{FLAGS} {os.environ.get('XLA_FLAGS', '').removeprefix(FLAGS)}"
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)


@contextlib.contextmanager
def optimising():
    """What is compiled here takes twice as long to compile, and a third as long to run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


def run_as_users_do(jitted, *arguments):
    """Calls `jitted` without any of `FLAGS`' shortcuts, which change how its sums are rounded."""
    defaults = {
        "xla_backend_extra_options": "",
        "xla_backend_optimization_level": 3,
        "xla_llvm_disable_expensive_passes": False,
    }
    with optimising():
        return jitted.lower(*arguments).compile(defaults)(*arguments)
