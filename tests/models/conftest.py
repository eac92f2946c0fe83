import pytest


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
