import pytest


@pytest.fixture
def kernels_supported(monkeypatch):
    """The choice of backend finds nothing in the kernels' way, whatever the device."""
    monkeypatch.setattr("jaxspec.ops.backend.obstacle", lambda _: None)
