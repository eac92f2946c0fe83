"""What a user's type checker makes of the package."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.manual
def test_pyright_takes_the_right_calls_and_refuses_each_wrong_one():
    programs = [f"tests/annotations/{kind}_calls.py" for kind in ("right", "wrong")]
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    result = subprocess.run([*command, *programs], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout, result.stderr
    report = json.loads(result.stdout)
    assert report["summary"]["filesAnalyzed"] == len(programs)
    assert [
        f"{Path(each['file']).name}:{each['range']['start']['line'] + 1}: {each['message']}"
        for each in report["generalDiagnostics"]
    ] == []
