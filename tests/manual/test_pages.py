"""The manual's stored files agree with the code and with each other."""

import json
import re
from pathlib import Path

import pytest

import jaxspec as js
from jaxspec.core import protocols

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def text_of(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        return "\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"])
    return text


def anchors(path):
    headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
    slugs = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
    return slugs | set(re.findall(r"^::: (.*)", text_of(path), re.MULTILINE))


def test_the_api_pages_list_each_public_name_once():
    listed = re.findall(r"^::: jaxspec\.(.*)", "\n".join(map(text_of, PAGES)), re.MULTILINE)
    public = [*js.__all__, *(f"testing.{name}" for name in js.testing.__all__)]
    hooks = [
        f"core.protocols.{name}"
        for name, value in vars(protocols).items()
        if isinstance(value, type) and value.__module__ == protocols.__name__
    ]
    assert sorted(listed) == sorted([*public, *hooks, "core.protocols.implements"])


def test_the_site_lists_each_page():
    listed = re.findall(r'"([^"]*\.md)"', text_of(ROOT / "zensical.toml"))
    assert sorted(ROOT / "docs" / name for name in listed) == sorted(ROOT.glob("docs/**/*.md"))


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", text_of(ROOT / "CHANGELOG.md"), re.MULTILINE)[1] == js.__version__


@pytest.mark.parametrize("path", PAGES + NOTEBOOKS, ids=lambda path: str(path.relative_to(ROOT)))
def test_links_lead_somewhere_and_names_exist(path):
    text = text_of(path)
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = path.parent / file if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
    for name in re.findall(r"`((?:examples|notebooks|jaxspec|tests)/[\w./]+)`", text):
        assert (ROOT / name).exists(), name
    assert set(re.findall(r"\bjs\.(\w+)", text)) <= {*js.__all__, "testing"}


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_notebook_is_stored_with_its_plots_and_nothing_stray(path):
    stored = path.read_text(encoding="utf-8")
    code = [cell for cell in json.loads(stored)["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    for cell in code:
        plots = [output for output in cell["outputs"] if "image/png" in output.get("data", {})]
        assert len(plots) == "".join(cell["source"]).count("plt.show()")
        assert not any("traceback" in out or out.get("name") == "stderr" for out in cell["outputs"])
    assert len(stored) < 250_000
