import warnings

import pytest


@pytest.fixture(autouse=True)
def _without_warnings():
    with warnings.catch_warnings():
        for category in (UserWarning, FutureWarning, RuntimeWarning):
            warnings.simplefilter("error", category)
        yield
