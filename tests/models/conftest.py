import jax
import pytest


@pytest.fixture(autouse=True)
def _quick_compilation():
    """These tests compile many programs and run each briefly, so optimising them does not pay."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", before or jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)
