"""Every public parameter, field and result has a real type, which users can name."""

import inspect
import re
import sys
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

import pytest

import jaxspec as js
from tests import public

pytestmark = pytest.mark.quick

# Where a protocol passes around a cache or a state, which only its owner reads.
OPAQUE = re.compile(
    r"\.\w+\((cache|pending|state)\)|\.(init\w*|commit|prefill|update|advance\w*)\(return\)"
)


@pytest.fixture(scope="module")
def annotations():
    """By place, with `Any` where none is written."""
    names, found = public.exported(), {}
    for name, function in public.functions().items():
        hints = get_type_hints(function, localns=names, include_extras=True)
        for each in [*inspect.signature(function).parameters, "return"]:
            if each not in ("self", "cls"):
                found[f"{name}({each})"] = hints.get(each, Any)
    for name, cls in names.items():
        if inspect.isclass(cls) and public.is_ours(cls):
            for field, owner in public.fields(cls).items():
                scope = vars(sys.modules[owner.__module__])
                found[f"{name}.{field}"] = get_type_hints(owner, scope, names, True)[field]
    return found


def parts(annotation):
    """The annotation and all inside it, but for those that are open on purpose."""
    if annotation in (js.PyTree, js.JsonValue, type[Any]):  # The last is part of `DTypeLike`.
        return
    yield get_origin(annotation) or annotation
    for inner in annotation if isinstance(annotation, list) else get_args(annotation):
        yield from parts(inner)


def test_nothing_public_is_any(annotations):
    assert {"sample(key)", "Stop.eos", "Model.head(return)"} <= set(annotations)
    assert [place for place, hint in annotations.items() if Any in parts(hint)] == []


def test_every_class_in_a_public_signature_is_exported(annotations):
    exported = list(public.exported().values())
    hidden = {
        place: part.__name__
        for place, hint in annotations.items()
        for part in parts(hint)
        if public.is_ours(part) and part not in exported
        if not OPAQUE.search(place) and not (is_typeddict(part) and part.__name__[0] == "_")
        if not place.startswith("PretrainedTokenizer.__init__")  # Only `load_tokenizer` calls it.
    }
    assert hidden == {}


def test_every_alias_is_exported():
    assert set(inspect.get_annotations(sys.modules["jaxspec.core.types"])) <= set(js.__all__)
