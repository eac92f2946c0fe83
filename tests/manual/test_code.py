"""Runs the code that readers see: each page, each example and each notebook.

Pages and examples share the test's process, and so its imports and compiled programs.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from jaxspec import cli

ROOT = Path(__file__).parents[2]
# Blocks fenced `py` are fragments, and do not run.
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# JAX takes these only before it starts.
NEEDS_A_PROCESS = re.compile("jax_num_cpu_devices|XLA_FLAGS")


def program_of(page):
    """A page's blocks in order, each on the lines that it has there, for tracebacks."""
    program = ""
    for block in BLOCK.finditer(page):
        program += "\n" * (page.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


def files(pattern):
    return [str(path.relative_to(ROOT)) for path in sorted(ROOT.glob(pattern))]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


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


@pytest.mark.manual
@pytest.mark.parametrize("name", [*files("examples/*.py"), "tests/releases/eagle_drafter.py"])
def test_example(name, run):
    run(name, read(name))


@pytest.mark.manual
@pytest.mark.parametrize(
    "name", [name for name in ["README.md", *files("docs/**/*.md")] if BLOCK.search(read(name))]
)
def test_page(name, run):
    run(name, program_of(read(name)))


def test_blocks_share_a_namespace_skip_fragments_and_fail_at_their_own_line(run):
    page = "# Title\n```python\nx = 1\n```\n```py\nx = 2\n```\n\n```python\nassert x == 2\n```\n"
    with pytest.raises(AssertionError) as failure:
        run("page.md", program_of(page))
    assert failure.traceback[-1].lineno + 1 == 10
