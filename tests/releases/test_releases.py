"""The names that the last release's docs show still exist.

`tests/manual/test_code.py` runs that release's examples and doc blocks. Its saved files are tested
beside the code that reads them.
"""

import re
from pathlib import Path

import pytest

from tests.releases.last_release import names, programs_to_run, recorded

pytestmark = pytest.mark.quick


def dotted(parts_by_name):
    return {
        *parts_by_name,
        *(f"{n}.{part}" for n, parts in parts_by_name.items() for part in parts),
    }


def test_exports_their_members_and_the_commands_flags_still_exist():
    released = dotted({name: parts.split() for name, parts in recorded()["names"].items()})
    assert {"sample", "Sequences.to_lists", "jaxspec generate.--top-k"} <= released
    assert released - dotted(names()) == set()


def test_the_record_is_of_the_last_release():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    last = re.search(r"^## ([\d.]+)$", changelog, re.MULTILINE)[1]  # Not one in development.
    assert recorded()["version"] == last, "run: python -m tests.releases.last_release"


@pytest.mark.parametrize(
    ("today", "expected"),
    [
        ({"page": ["a = 1  # One.\n", "new = 0\n", "b = 2\n", "c = 3\n"]}, {}),
        ({"page": ["a = 1\n", "b = 5\n", "c = 3\n"]}, {"page": "a = 1\nb = 2\n"}),
        ({}, {"page": "a = 1\nb = 2\nc = 3\n"}),
    ],
    ids=["kept", "changed", "deleted"],
)
def test_released_blocks_run_up_to_the_last_that_has_changed(today, expected):
    assert programs_to_run({"page": ["a = 1\n", "b = 2\n", "c = 3\n"]}, today) == expected
