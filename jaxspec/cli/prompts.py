"""The flags that say how to read prompts, and the ids that an entry stands for."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

from jaxspec.cli.prompt_file import FORMATS, Entry

SAMPLING = ("temperature", "top_k", "top_p", "min_p")
SETTINGS = ("max_new_tokens", "stop", *SAMPLING)
"""The fields with which an entry overrides a flag."""


def add_arguments(group: Any) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add("--system", metavar="TEXT", help="a system message before each prompt")
    add("--raw", action="store_true", help="do not apply the model's chat template")
    group.add_argument("--format", choices=FORMATS, default="auto", help="of the --prompts file")


def encode(entry: Entry, args: argparse.Namespace, tokenizer: Any) -> list[int]:
    prompt, messages = entry.fields.get("prompt"), entry.fields.get("messages")
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    if (system or messages is not None) and not tokenizer.has_chat_template:
        raise ValueError(f"{args.model} has no chat template, which --system and messages need")
    if messages is not None:
        return tokenizer.encode_chat(system + messages)
    if tokenizer.has_chat_template and not args.raw:
        return tokenizer.encode_chat([*system, {"role": "user", "content": prompt}])
    return tokenizer.encode(prompt)


@contextlib.contextmanager
def blaming(entry: Entry, args: argparse.Namespace) -> Iterator[None]:
    """Adds the entry's file and line to an error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        where = "" if args.prompts is None else f"{args.prompts}, line {entry.line}: "
        raise ValueError(f"{where}{error}") from error
