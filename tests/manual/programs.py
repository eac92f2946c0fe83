"""The code that readers see: the examples, and the blocks of the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Blocks fenced `py` are fragments, and do not run.
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def files(pattern):
    return [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob(pattern))]


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def blocks_by_file():
    """The code blocks of each page that has any. An example is one block."""
    pages = {name: BLOCK.findall(read(name)) for name in ["README.md", *files("docs/**/*.md")]}
    examples = {name: [read(name)] for name in files("examples/*.py")}
    return examples | {name: blocks for name, blocks in pages.items() if blocks}


def program_of(name, text):
    """A file's code. A page's blocks keep the lines that they have there, for tracebacks."""
    if name.endswith(".py"):
        return text
    program = ""
    for block in BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program
