"""A plugin, `-p tests.without_flax`, that skips each test or file at its first import of Flax.

Flax lags behind JAX at times. This lets all the rest run on a JAX that Flax cannot import with.
"""

import sys

import pytest


class SkipAtFlax:
    def find_spec(self, name, path, target=None):
        if name == "flax":
            pytest.skip("needs Flax", allow_module_level=True)


sys.meta_path.insert(0, SkipAtFlax())
