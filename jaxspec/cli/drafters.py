"""The drafters that the command line offers."""

import argparse
import functools
import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from jaxspec.cli.counts import count
from jaxspec.cli.models import TOY
from jaxspec.core.checks import static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.limits import MAX_DEPTH, MAX_NODES
from jaxspec.core.model import Model
from jaxspec.core.protocols import HasMaxLength, implements
from jaxspec.drafters.adaptive import Adaptive
from jaxspec.drafters.eagle import EagleDrafter
from jaxspec.drafters.lookahead import MAX_NGRAM, LookaheadDrafter
from jaxspec.drafters.medusa import MedusaDrafter
from jaxspec.drafters.model import ModelDrafter
from jaxspec.drafters.ngram import NgramDrafter
from jaxspec.drafters.recurrent import RecurrentDrafter
from jaxspec.drafters.recycling import RecyclingDrafter
from jaxspec.drafters.suffix import SuffixDrafter
from jaxspec.speculation.verifiers import RULES

if TYPE_CHECKING:
    from jaxspec.drafters.loading import AttachedDrafter

_DEFAULT_LENGTH = 4
_UNTRAINED: dict[str, Callable[[argparse.Namespace], Drafter]] = {
    "ngram": lambda args: NgramDrafter(_length(args)),
    "lookahead": lambda args: LookaheadDrafter(ngram=_length(args, MAX_NGRAM - 1) + 1),
    "recycling": lambda args: RecyclingDrafter(args.draft_nodes or RecyclingDrafter.tree),
    "suffix": lambda args: SuffixDrafter(_length(args)),
}
_TUNED_BY_DEFAULT = ("ngram", "lookahead", "recycling")
_SIZED_BY_NODES = MedusaDrafter | RecyclingDrafter


def add_arguments(parser: argparse.ArgumentParser, *, several: bool = False) -> None:
    """With `several`, the flags that name a drafter may be mixed and repeated."""
    about = f"Name any number of drafters; by default, {', '.join(_TUNED_BY_DEFAULT)}."
    group = parser.add_argument_group("speculation", about if several else None)
    if several:
        add = functools.partial(group.add_argument, action="append", default=[])
    else:
        add = group.add_mutually_exclusive_group().add_argument
    add(
        "--draft",
        metavar="NAME",
        help="a smaller model, EAGLE-3, DFlash, DSpark, heads, or the model for its own MTP layer",
    )
    add("--heads", metavar="FOLDER", help="Medusa heads or a recurrent head, from `jaxspec train`")
    add("--drafter", choices=_UNTRAINED, help="a method that needs no weights")
    add = group.add_argument
    add(
        "--draft-length",
        type=count(1, MAX_DEPTH),
        metavar="K",
        help=f"drafts in a path; default: the fastest, up to {_DEFAULT_LENGTH} or its own length",
    )
    add(
        "--draft-nodes",
        type=count(2, MAX_NODES),
        metavar="N",
        help=f"of a Medusa ({MedusaDrafter.tree}) or recycling ({RecyclingDrafter.tree}) tree; "
        "makes EAGLE-3 and MTP draft one",
    )
    add(
        "--verifier",
        choices=RULES,
        default="auto",
        help="typical changes the output's distribution; default: auto",
    )


def from_arguments(
    args: argparse.Namespace, target: Model, load_draft: Callable[[str], Model]
) -> Drafter | None:
    """The drafter that the flags ask for, or None."""
    drafter = None
    if args.draft is not None:
        drafter = _from_draft(args.draft, args, target, load_draft)
    elif args.heads is not None:
        drafter = _from_heads(args.heads, args, target)
    elif args.drafter is not None:
        drafter = _UNTRAINED[args.drafter](args)
    elif args.verifier != "auto":
        raise ValueError("--verifier needs --draft, --heads or --drafter")
    _check_sizes_apply(args, [] if drafter is None else [drafter])
    # Under the other verifiers the text would depend on timing, and a seed could not repeat it.
    is_fixed = args.draft_length or args.draft_nodes or args.verifier not in ("auto", "match")
    return drafter if drafter is None or is_fixed else Adaptive(drafter)


def candidates(
    args: argparse.Namespace, target: Model, load_draft: Callable[[str], Model]
) -> dict[str, Drafter]:
    """The drafters for `tune` to try, each under the flag that names it."""
    found = {}
    for name in args.draft:
        found["--draft", name] = _from_draft(name, args, target, load_draft)
    for folder in args.heads:
        found["--heads", folder] = _from_heads(folder, args, target)
    for name in args.drafter if args.drafter or found else _TUNED_BY_DEFAULT:
        found["--drafter", name] = _UNTRAINED[name](args)
    _check_sizes_apply(args, [*found.values()])
    return {shlex.join(flag): drafter for flag, drafter in found.items()}


def size_flag(drafter: Drafter, args: argparse.Namespace) -> str:
    """The flag that gives one of the `candidates` its size, which tuning may have changed."""
    if isinstance(drafter, _SIZED_BY_NODES):
        return f"--draft-nodes {len(drafter.tree) + 1}"
    nodes = (
        f" --draft-nodes {drafter.tree}"
        if isinstance(drafter, EagleDrafter) and drafter.tree
        else ""
    )
    return f"--draft-length {getattr(drafter, 'length', _length(args))}{nodes}"


def for_demo(draft: Model, *, every: bool) -> dict[str, Drafter]:
    """The drafters that the demo compares on the toy pair. It shows the first one's text."""
    from jaxspec.drafters.loading import toy_drafter  # Flax takes a while to import.

    # A CPU pays for each node and each pass of a drafter. A short recurrent draft has few of both.
    drafters: dict[str, Drafter] = {
        "recurrent": replace(toy_drafter("recurrent"), paths=1, length=3)
    }
    if not every:
        return drafters
    return drafters | {
        "draft model": ModelDrafter(draft, length=3),
        "n-gram": NgramDrafter(),
        "lookahead": LookaheadDrafter(),
        "recycling": RecyclingDrafter(tree=16),
        "Medusa": MedusaDrafter(toy_drafter("medusa").heads, tree=16),
        "EAGLE-3": toy_drafter("eagle"),
        "DSpark": toy_drafter("block"),
    }


def _from_draft(
    name: str, args: argparse.Namespace, target: Model, load_draft: Callable[[str], Model]
) -> Drafter:
    from jaxspec.drafters.loading import load_attached  # Flax takes a while to import.

    attached = None if name == TOY else load_attached(name, target)
    return _sized(attached or ModelDrafter(load_draft(name)), args)


def _from_heads(folder: str, args: argparse.Namespace, target: Model) -> Drafter:
    from jaxspec.drafters.loading import load_attached  # Flax takes a while to import.

    drafter = load_attached(folder, target)
    if not isinstance(drafter, MedusaDrafter | RecurrentDrafter):
        raise ValueError(f"--heads must hold Medusa or recurrent heads; for {folder}, use --draft")
    return _sized(drafter, args)


def _sized(drafter: "AttachedDrafter | ModelDrafter", args: argparse.Namespace) -> Drafter:
    """`drafter` with the sizes that the flags give, and otherwise those that it was saved with."""
    if isinstance(drafter, MedusaDrafter):
        return MedusaDrafter(drafter.heads, args.draft_nodes) if args.draft_nodes else drafter
    if isinstance(drafter, EagleDrafter) and args.draft_nodes:
        drafter = replace(drafter, tree=args.draft_nodes)
    if args.draft_length is None:
        return drafter
    return replace(drafter, length=_length(args, _max_length(drafter)))


def _max_length(drafter: Drafter) -> int:
    return drafter.max_length if implements(drafter, HasMaxLength) else MAX_DEPTH


def _length(args: argparse.Namespace, most: int = MAX_DEPTH) -> int:
    return static_int("--draft-length", args.draft_length or _DEFAULT_LENGTH, 1, most)


def _check_sizes_apply(args: argparse.Namespace, drafters: list[Drafter]) -> None:
    by_nodes = [isinstance(drafter, _SIZED_BY_NODES) for drafter in drafters]
    trees = any(isinstance(drafter, _SIZED_BY_NODES | EagleDrafter) for drafter in drafters)
    if args.draft_nodes is not None and not trees:
        raise ValueError("--draft-nodes needs Medusa heads, EAGLE-3, MTP or --drafter recycling")
    if args.draft_length is not None and all(by_nodes):
        raise ValueError("--draft-length needs a drafter other than Medusa and recycling")
