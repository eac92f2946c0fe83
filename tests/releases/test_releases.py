"""A program or a command that was written for an earlier release still runs."""

import json
from itertools import takewhile

import pytest

from tests.releases.interface import FOLDER, interface

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def now():
    return interface()


@pytest.fixture(params=sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def then(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def takes_every_call(new, old):
    """Whether the signature `new` only adds defaults, and optional parameters at the end."""

    def kept(parameter, candidates):
        return any(parameter in (each, each.partition("=")[0]) for each in candidates)

    positional = list(takewhile(lambda parameter: not parameter.startswith("*"), old))
    added = [each for each in new if each not in old and not each.startswith("*")]
    return (
        all(kept(each, new[index : index + 1]) for index, each in enumerate(positional))
        and all(kept(each, new) for each in old if each != "*")
        and all("=" in each for each in added)
    )


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ("a, b=1, *, c, d=2", True),
        ("a=0, b=1, e=3, *, d=2, c, f=4", True),
        ("a, e=3, b=1, *, c, d=2", False),
        ("a, *, b=1, c, d=2", False),
        ("a, /, b=1, *, c, d=2", False),
        ("x, b=1, *, c, d=2", False),
        ("a, b=2, *, c, d=2", False),
        ("a, b=1, *, c, d", False),
        ("a, b=1, *, c", False),
        ("a, b=1, *, c, d=2, e", False),
    ],
)
def test_the_rule_for_signatures(new, allowed):
    assert takes_every_call(new.split(", "), ["a", "b=1", "*", "c", "d=2"]) == allowed


def test_names_and_their_members_stay(then, now):
    assert set(then["names"]) - set(now["names"]) == set()
    lost = {name: {*members} - {*now["names"][name]} for name, members in then["names"].items()}
    assert {name: members for name, members in lost.items() if members} == {}


@pytest.mark.parametrize("kind", ["protocols", "enums", "tuples"])
def test_what_users_implement_store_or_unpack_is_the_same(then, now, kind):
    assert {name: now[kind].get(name) for name in then[kind]} == then[kind]


def test_signatures_take_every_call_that_they_took(then, now):
    pairs = {
        name: (now["signatures"].get(name, []), old) for name, old in then["signatures"].items()
    }
    assert {name: pair for name, pair in pairs.items() if not takes_every_call(*pair)} == {}


def test_flags_stay(then, now):
    assert set(then["flags"]) - set(now["flags"]) == set()
    for name, old in then["flags"].items():
        new = now["flags"][name]
        assert (new["values"], new["default"]) == (old["values"], old["default"]), name
        assert not new["choices"] or set() < set(old["choices"]) <= set(new["choices"]), name
    commands = {name.rpartition(" ")[0] for name in then["flags"]}
    for name, new in now["flags"].items():
        if new["required"] and name.rpartition(" ")[0] in commands:
            assert then["flags"].get(name, {}).get("required"), f"{name} is newly required"
