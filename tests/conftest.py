import os
import re

# Parallel workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from pallas_kernels.support import OLDEST_JAX, interpreting, obstacle


def pytest_addoption(parser):
    parser.addoption(
        "--kernels",
        action="store_true",
        help="also interpret and lower the kernels without a GPU; fail if this JAX cannot",
    )


def pytest_configure(config):
    if re.search(r"(?<!not )\bsharding", config.getoption("markexpr")):
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)


def pytest_collection_modifyitems(config, items):
    no_gpu, wanted = obstacle(1), config.getoption("--kernels")
    if wanted and jax.__version_info__ < OLDEST_JAX:
        raise pytest.UsageError(f"--kernels needs JAX {OLDEST_JAX}; this is {jax.__version__}")
    for item in items:
        if no_gpu and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=no_gpu))
        elif no_gpu and item.get_closest_marker("kernels") and not wanted:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU, or --kernels"))


@pytest.fixture(params=["xla", pytest.param("pallas", marks=pytest.mark.kernels)])
def backend(request):
    """Both backends. Without a GPU, the kernels are interpreted: keep rows and shapes few."""
    with interpreting(request.param == "pallas" and obstacle(1) is not None):
        yield request.param


@pytest.fixture(params=["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def compiled_backend(request):
    """Both backends, for tests too large to interpret."""
    return request.param


@pytest.fixture
def quick_compilation():
    """For tests that compile many programs and run each briefly, where optimising does not pay."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", before or jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
