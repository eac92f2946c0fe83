import contextlib
import gc
import os
import re

# Parallel workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from pallas_kernels.support import OLDEST_JAX, assuming, interpreting, obstacle, target
from tests.gpus import GPUS
from tests.type_hook import check_shapeless_functions_quickly
from tests.xla_effort import compile_quickly, optimising

# The tests are for kernels that may not have run on this GPU yet.
os.environ.setdefault("JAXSPEC_UNTESTED_GPU", "1")
# Tracing makes millions of objects that JAX's caches keep, and each collection visits them.
gc.set_threshold(50_000, 20, 20)


def pytest_addoption(parser):
    parser.addoption(
        "--kernels",
        action="store_true",
        help="also interpret and lower the kernels without a GPU; fail if this JAX cannot",
    )
    parser.addoption(
        "--xla-defaults", action="store_true", help="compile for a CPU as XLA does by default"
    )
    add = parser.getgroup("Treat the GPU as a lesser one").addoption
    add("--capability", choices=GPUS, help="build the kernels as for such a GPU, such as 8.6")
    add("--multiprocessors", type=int, metavar="N", help="size the launches for this many")
    add("--old-assembler", action="store_true", help="use only what CUDA 12.6 assembles")


def _asks_for(marker, config):
    return re.search(rf"(?<!not )\b{marker}", config.getoption("markexpr"))


def pytest_configure(config):
    if _asks_for("sharding", config):
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 8)
    if not config.getoption("--xla-defaults"):
        compile_quickly()
    if config.getoption("--jaxtyping-packages"):
        check_shapeless_functions_quickly()
    config.addinivalue_line(
        "markers", "compile: needs JAX's CUDA plugin and no GPU; runs only with -m compile"
    )
    _assume_a_lesser_gpu(config.option)


def _assume_a_lesser_gpu(options):
    if not (options.capability or options.multiprocessors or options.old_assembler):
        return
    if reason := obstacle(1):
        raise pytest.UsageError(f"there is no GPU to treat as a lesser one: {reason}")
    multiprocessors = options.multiprocessors or target().multiprocessors
    gpu = GPUS.get(options.capability, target())
    assuming.set_global(gpu._replace(multiprocessors=multiprocessors))
    if options.old_assembler:
        pytest.MonkeyPatch().setattr("pallas_kernels.simt.memory.ptx_version", lambda: 85)


def pytest_sessionfinish():
    gc.freeze()  # Else pytest and Python search all of JAX's caches for garbage, several times.


def pytest_terminal_summary(terminalreporter):
    if assuming.value:
        terminalreporter.write_line(f"The kernels were built for {assuming.value}")


def pytest_collection_modifyitems(config, items):
    no_gpu, wanted = obstacle(1), config.getoption("--kernels")
    if wanted and jax.__version_info__ < OLDEST_JAX:
        raise pytest.UsageError(f"--kernels needs JAX {OLDEST_JAX}; this is {jax.__version__}")
    if not _asks_for("compile", config):
        unwanted = [item for item in items if item.get_closest_marker("compile")]
        config.hook.pytest_deselected(items=unwanted)
        items[:] = [item for item in items if item not in unwanted]
    for item in items:
        if no_gpu and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason=no_gpu))
        elif no_gpu and item.get_closest_marker("kernels") and not wanted:
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or --kernels"))


@pytest.fixture(params=["xla", pytest.param("pallas", marks=pytest.mark.kernels)])
def backend(request):
    """Both backends. Without a GPU, the kernels are interpreted: keep rows and shapes few."""
    with interpreting(request.param == "pallas" and obstacle(1) is not None):
        yield request.param


@pytest.fixture(params=["xla", pytest.param("pallas", marks=pytest.mark.gpu)])
def compiled_backend(request):
    """Both backends, for tests too large to interpret."""
    return request.param


@pytest.fixture(autouse=True)
def _optimised_if_marked(request):
    marked = request.node.get_closest_marker("optimised")
    with optimising() if marked else contextlib.nullcontext():
        yield


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.set_num_threads(1)  # Its idle threads spin, against XLA's.
    with torch.no_grad():
        yield torch


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers
