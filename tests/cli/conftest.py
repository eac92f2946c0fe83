import numpy as np
import pytest

from jaxspec import cli
from tests.tables import table_model


@pytest.fixture
def alphabet(monkeypatch):
    """Tables that recite the alphabet, in place of the toy pair."""
    successor = 40.0 * np.roll(np.eye(256), 1, axis=1)
    forgets_e = successor.copy()
    forgets_e[ord("d")] = successor[0]
    pair = table_model(successor, context_length=64), table_model(forgets_e)
    monkeypatch.setattr("jaxspec.checkpoints.toy.toy_pair", lambda: pair)


@pytest.fixture
def run(capsys):
    def run(line, *more):
        try:
            status = cli.main([*line.split(), *more])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
