import subprocess
import sys

import pytest

import jaxspec as js
from tests import public

IMPORT = """
import sys, jax
settings = dict(jax.config.values)
sockets = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
import jaxspec, jaxspec.cli
assert not sockets, sockets
from jax._src import xla_bridge
loaded = {"flax", "optax", "huggingface_hub", "transformers", "torch", "tqdm"} & set(sys.modules)
loaded |= {"jsonschema", "pydantic"} & set(sys.modules)
assert not loaded, loaded
assert not xla_bridge.backends_are_initialized()
assert settings.items() <= jax.config.values.items()
assert callable(jaxspec.testing.check_model)
"""


def test_importing_loads_no_model_library_touches_no_device_or_network_and_changes_no_setting():
    result = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_every_public_name_exists_and_is_documented():
    named = {name: value for name, value in public.exported().items() if public.is_ours(value)}
    assert [name for name, value in named.items() if not value.__doc__] == []
    assert dir(js) == sorted(js.__all__)
    with pytest.raises(AttributeError, match="has no attribute 'generat'"):
        js.generat  # noqa: B018
