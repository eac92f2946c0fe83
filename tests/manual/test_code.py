"""Runs each page, example and notebook, and the last release's pages and examples.

Pages and examples share the test's process, and so its imports and compiled programs.
"""

import re
import subprocess
import sys

import pytest

from jaxspec import cli
from tests.manual.programs import ROOT, blocks_by_file, files, program_of, read
from tests.releases.last_release import programs_to_run, recorded

# JAX takes these only before it starts.
NEEDS_A_PROCESS = re.compile("jax_num_cpu_devices|XLA_FLAGS")
CURRENT = blocks_by_file()
RELEASED = programs_to_run(recorded()["blocks"], CURRENT)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(name, program):
        monkeypatch.chdir(tmp_path)
        if NEEDS_A_PROCESS.search(program):
            subprocess.run([sys.executable, "-c", program], check=True)
            return
        main = type(sys)("__main__")
        main.__file__ = str(ROOT / name)
        monkeypatch.setitem(sys.modules, "__main__", main)
        monkeypatch.setattr(sys, "argv", [name])
        exec(compile(program, main.__file__, "exec"), vars(main))

    return run


@pytest.mark.manual
def test_the_demo_drafts_well_and_keeps_the_plain_text(capsys):
    assert cli.main(["demo"]) == 0
    assert re.search(r"recurrent +2\.\d\d .* yes\n", capsys.readouterr().out)


@pytest.mark.manual
@pytest.mark.parametrize("name", files("notebooks/*.ipynb"))
def test_notebook(name, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.reads(read(name), as_version=4)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=600)


def in_its_tier(name):
    """Only the `hub` tests have PyTorch. Its one user trains, which is quicker optimised."""
    if "\nimport torch" in read(name):
        return pytest.param(name, marks=[pytest.mark.hub, pytest.mark.optimised])
    return pytest.param(name, marks=pytest.mark.manual)


@pytest.mark.parametrize("name", [in_its_tier(x) for x in CURRENT if "own_model_" not in x])
def test_example_or_page(name, run):
    """`test_adapters.py` runs the others."""
    run(name, program_of(name, read(name)))


@pytest.mark.manual
@pytest.mark.parametrize("name", RELEASED)
def test_the_last_releases_version_of(name, run):
    run(f"released/{name}", RELEASED[name])


def test_blocks_share_a_namespace_skip_fragments_and_fail_at_their_own_line(run):
    page = "# Title\n```python\nx = 1\n```\n```py\nx = 2\n```\n\n```python\nassert x == 2\n```\n"
    with pytest.raises(AssertionError) as failure:
        run("page.md", program_of("page.md", page))
    assert failure.traceback[-1].lineno + 1 == 10
