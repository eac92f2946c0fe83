"""Writes api.md, beside this file, from the docstrings of the public names."""

import ast
import dataclasses
import enum
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias, is_typeddict

import jaxspec
import jaxspec.testing

PAGE = Path(__file__).with_name("api.md")
OPENING = """\
# API reference

Every public name, after `import jaxspec as js`. Whatever is not listed is private.
`python docs/make_api.py` writes this page from the docstrings.

In shapes, `B` is the batch, `V` the vocabulary, `K` the draft length, `N` the nodes of a tree, `T`
a sequence's length and `C` the capacity for new tokens. `...` is any leading shape."""

# A name goes under the longest of these that its module begins with.
SECTIONS = {
    "Sampling": ("sampling", "ops", "core.params", "core.keys"),
    "Generation": ("decoding", "core"),
    "Processors": ("processors", "core.processor"),
    "Drafters": ("drafters", "core.drafter", "tuning"),
    "Trees and verifiers": ("speculation", "core.tree", "core.verdict", "core.verifier"),
    "Models": ("models", "core.model"),
    "Training": ("training",),
    "Testing": ("testing",),
}
# Each exported alias, with the module that defines it.
ALIASES = {
    name: module
    for path, module in list(sys.modules.items())
    if path.startswith("jaxspec.")
    for name, annotation in inspect.get_annotations(module).items()
    if annotation is TypeAlias and name in jaxspec.__all__
}
PUBLIC = {
    f"js.{name}": getattr(jaxspec, name) for name in jaxspec.__all__ if name not in ALIASES
} | {f"jaxspec.testing.{name}": getattr(jaxspec.testing, name) for name in jaxspec.testing.__all__}
CLASSES = {value.__name__: value for value in PUBLIC.values() if inspect.isclass(value)}
LISTS = {"Args": "Argument", "Attributes": "Field"}
AXES = {"K1": "K + 1", "PN": "P + N"}
NO_BREAK = "\N{NO-BREAK SPACE}"


class Verbatim(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def page() -> str:
    """The whole of api.md."""
    sections: dict[str, list[str]] = {title: [] for title in SECTIONS}
    for name in sorted(PUBLIC, key=lambda name: (inspect.isclass(PUBLIC[name]), name)):
        sections[section_of(PUBLIC[name])].append(name)
    index = [
        (f"[{title}](#{anchor(title)})", ", ".join(link(PUBLIC[name]) for name in names))
        for title, names in sections.items()
    ]
    index.append(("[Types](#types)", ", ".join(f"`{name}`" for name in sorted(ALIASES))))
    blocks = [OPENING, table(("Section", "Names"), index)]
    for title, names in sections.items():
        blocks += [f"## {title}", *(block for name in names for block in entry(name))]
    blocks += ["## Types", table(("Alias", "Meaning"), list(aliases()))]
    return "\n\n".join(blocks) + "\n"


def aliases() -> Iterator[tuple[str, str]]:
    """Each alias, with the string that follows it in the source and what it stands for."""
    for name, module in sorted(ALIASES.items()):
        for node, following in itertools.pairwise(ast.parse(inspect.getsource(module)).body):
            if isinstance(node, ast.AnnAssign) and node.value and ast.unparse(node.target) == name:
                assert isinstance(following, ast.Expr), f"{name} needs a docstring"
                meaning = one_line(ast.literal_eval(following.value))
                yield f"`js.{name}`", f"{meaning} `{ast.unparse(node.value)}`"


def section_of(value: Any) -> str:
    module = value.__module__.removeprefix("jaxspec.")
    titles = {start: title for title, starts in SECTIONS.items() for start in starts}
    if matches := [start for start in titles if module.startswith(start)]:
        return titles[max(matches, key=len)]
    raise ValueError(f"SECTIONS has no place for {value.__name__}, of {value.__module__}")


def entry(name: str) -> Iterator[str]:
    value = PUBLIC[name]
    yield f"### {heading(value)}"
    if is_called(value):
        yield f"```py\n{call(name, value)}\n```"
    for title, text in parts(value.__doc__):
        if title in LISTS:
            rows = [(f"`{key}`{shape(value, key)}", meaning) for key, meaning in items(text)]
            yield table((LISTS[title], "Meaning"), rows)
        elif title == "Raises":
            yield from (f"**Raises `{error}`:** {reason}" for error, reason in items(text))
        elif text.startswith(">>>"):
            yield f"```pycon\n{text}\n```"
        else:
            yield f"**{title}:** {text}" if title else text
    if isinstance(value, enum.EnumType):
        yield table(("Member", "Meaning"), enum_members(value))
    elif inspect.isclass(value):
        if not is_called(value) and (names := undescribed_fields(value)):
            yield f"Fields: {', '.join(f'`{name}`{shape(value, name)}' for name in names)}."
        if listed := "\n".join(members(value)):
            yield listed
    elif results := returned(value):
        verb = "Yields" if "Iterator" in result_type(value) else "Returns"
        yield f"{verb} {' and '.join(map(link, results))}."


def is_called(value: Any) -> bool:
    """Protocols, enums and plain results are not, so their signatures would be noise."""
    if not inspect.isclass(value):
        return True
    if isinstance(value, enum.EnumType) or is_protocol(value) or is_typeddict(value):
        return False
    if value is jaxspec.PretrainedTokenizer:  # `load_tokenizer` makes it, from private parts.
        return False
    is_record = dataclasses.is_dataclass(value) or issubclass(value, tuple)
    is_result = any(value in returned(each) for each in PUBLIC.values() if inspect.isfunction(each))
    return not (is_record and is_result) or hasattr(value, "__post_init__")


def is_protocol(value: Any) -> bool:
    return getattr(value, "_is_protocol", False)


def parameters(value: Any, types: dict[str, str] | None = None) -> str:
    """The signature, with the given `types` as its annotations."""
    function = value.__init__ if inspect.isclass(value) and "__init__" in vars(value) else value
    written = {name: Verbatim(text) for name, text in (types or {}).items()}
    shown = [
        each.replace(annotation=written.get(each.name, each.empty), default=default_of(each))
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(shown)).replace("'", '"')


def call(name: str, value: Any) -> str:
    """The signature with its types, in lines that break only between parameters."""
    signature = parameters(value, written_types(value)).replace(" ", NO_BREAK)
    breakable = re.sub(rf",{NO_BREAK}(?=\*|/|\w+:)", ", ", signature)
    lines = textwrap.fill(name + breakable, 100, subsequent_indent="    ", break_long_words=False)
    return lines.replace(NO_BREAK, " ")


def written_types(value: Any) -> dict[str, str]:
    """Each parameter's type as the source spells it, since at run time an alias has no name."""
    types: dict[str, str] = {}
    for owner in reversed(getattr(value, "__mro__", [value])):
        if not owner.__module__.startswith("jaxspec."):
            continue
        source = ast.parse(inspect.getsource(owner)).body[0]
        assert isinstance(source, ast.FunctionDef | ast.ClassDef)
        if isinstance(source, ast.ClassDef):
            fields = (node for node in source.body if isinstance(node, ast.AnnAssign))
            types |= {ast.unparse(node.target): spelling(node.annotation) for node in fields}
        for node in ast.walk(source):
            if isinstance(node, ast.FunctionDef) and (node is source or node.name == "__init__"):
                taken = (arg for arg in ast.walk(node.args) if isinstance(arg, ast.arg))
                types |= {arg.arg: spelling(arg.annotation) for arg in taken if arg.annotation}
    return types


def spelling(annotation: ast.expr) -> str:
    return (
        str(annotation.value) if isinstance(annotation, ast.Constant) else ast.unparse(annotation)
    )


def default_of(parameter: inspect.Parameter) -> Any:
    """A default that has no literal, such as a dtype, is shown by its name."""
    default = parameter.default
    return default if default is parameter.empty else getattr(default, "__name__", default)


def result_type(function: Any) -> str:
    return inspect.formatannotation(inspect.signature(function).return_annotation)


def returned(function: Any) -> list[Any]:
    """The classes of its result or results, if all of them are public."""
    names = re.findall(r"(\w+)(?:,|\]|$)", result_type(function))
    is_public = all(name in CLASSES for name in names) and "Array" not in result_type(function)
    return [CLASSES[name] for name in names] if is_public else []


def undescribed_fields(cls: type) -> list[str]:
    described = re.findall(r"^ *(\w+):", cls.__doc__ or "", re.MULTILINE)
    public = (name for name in inspect.get_annotations(cls) if not name.startswith("_"))
    return [name for name in public if name not in described]


def shape(owner: Any, field: str) -> str:
    """A field's jaxtyping shape, written as the docs write shapes."""
    annotation = inspect.get_annotations(owner).get(field) if inspect.isclass(owner) else None
    found = re.search(r"\[(?:jax\.)?Array, '(.*?)'\]", str(annotation))
    if not found:
        return ""
    axes = ["..." if axis[0] == "*" else AXES.get(axis, axis) for axis in found[1].split()]
    return f" `[{', '.join(axes)}]`"


def members(cls: type) -> Iterator[str]:
    """Its documented methods and properties, with a pointer to those of a public base."""
    for base in cls.__bases__:
        if base in CLASSES.values():
            yield f"- Also everything of {link(base)}."
    for name, member in vars(cls).items():
        function = (
            member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        )
        is_public = not name.startswith("_") or name == "__call__"
        if not (is_public and inspect.isfunction(function) and function.__doc__):
            continue
        owner = cls.__name__ if isinstance(member, staticmethod | classmethod) else ""
        taken = "" if isinstance(member, property) else parameters(function)
        sections = list(parts(function.__doc__))
        prose = " ".join(
            f"{title}: {text}" if title else text for title, text in sections if title not in LISTS
        )
        yield f"- `{owner}.{name}{taken}`: {one_line(prose)}"
        for text in (text for title, text in sections if title in LISTS):
            yield from (f"  - `{key}`: {meaning}" for key, meaning in items(text))


def enum_members(cls: Any) -> list[tuple[str, str]]:
    """Python drops the string that follows a member, so it is read from the source."""
    body = ast.parse(inspect.getsource(cls)).body[0]
    assert isinstance(body, ast.ClassDef)
    meanings: dict[str, str] = {}
    for node in body.body[1:]:
        if isinstance(node, ast.Assign):
            meanings[f"`{ast.unparse(node)}`"] = ""
        elif isinstance(node, ast.Expr):
            meanings[next(reversed(meanings))] = one_line(ast.literal_eval(node.value))
    return list(meanings.items())


def parts(docstring: str) -> Iterator[tuple[str, str]]:
    """Each paragraph, with its title if it is a section such as `Args:`."""
    for paragraph in inspect.cleandoc(docstring).split("\n\n"):
        section = re.fullmatch(r"(\w+):\n( .*)", paragraph, re.DOTALL)
        yield (section[1], textwrap.dedent(section[2])) if section else ("", paragraph)


def items(text: str) -> Iterator[tuple[str, str]]:
    for item in re.split(r"\n(?=\S)", text):
        key, _, meaning = item.partition(":")
        yield key, one_line(meaning)


def one_line(text: str) -> str:
    return " ".join(text.split())


def table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in [header, *rows]]
    return "\n".join([f"| {lines[0]} |", "|---|---|", *(f"| {line} |" for line in lines[1:])])


def heading(value: Any) -> str:
    """Anchors ignore case, so `sample` and `Sample` need more to tell them apart."""
    kind = "protocol " if is_protocol(value) else "class " if inspect.isclass(value) else ""
    return f"{kind}`{value.__name__}`"


def anchor(title: str) -> str:
    return title.lower().replace("`", "").replace(" ", "-")


def link(value: Any) -> str:
    return f"[`{value.__name__}`](#{anchor(heading(value))})"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
