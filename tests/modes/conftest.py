import warnings

import pytest


@pytest.fixture(autouse=True)
def _quick_and_without_warnings(quick_compilation):
    with warnings.catch_warnings():
        for category in (UserWarning, FutureWarning, RuntimeWarning):
            warnings.simplefilter("error", category)
        yield
