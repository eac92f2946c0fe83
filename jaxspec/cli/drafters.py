"""The drafters that the command line offers."""

import argparse
from collections.abc import Callable
from typing import Any

from jaxspec.drafters.model import ModelDrafter
from jaxspec.speculation.verifiers import VERIFIERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speculation")
    group.add_argument("--draft", metavar="NAME", help="a smaller model with the same tokenizer")
    group.add_argument("--draft-length", type=int, default=4, metavar="K", help="default: 4")
    group.add_argument("--verifier", choices=VERIFIERS, default="auto", help="default: auto")


def from_arguments(args: argparse.Namespace, load_draft: Callable[[str], Any]) -> Any:
    """The drafter that the flags ask for, or None."""
    if args.draft is None:
        return None
    return ModelDrafter(load_draft(args.draft), length=args.draft_length)


def for_demo(target: Any, draft: Any) -> dict[str, Any]:
    """The drafters that the demo compares on the toy pair. It shows the first one's text."""
    return {"draft model": ModelDrafter(draft, length=4)}
