"""The adapters in examples/. Each checks itself against its original, then generates."""

import json
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.manual

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["own_model_jax", "own_model_linen", "own_model_recurrent"])
def test_adapter(name, capsys):
    path = EXAMPLES / f"{name}.py"
    runpy.run_path(str(path), run_name="__main__")
    checks, rows = capsys.readouterr().out.splitlines()
    assert checks.startswith("14 checks passed")
    assert [len(row) for row in json.loads(rows)] == [8, 8]
    adapter = path.read_text().split("# The adapter")[1].split("def main")[0]
    assert len(adapter.strip().splitlines()) < 50
