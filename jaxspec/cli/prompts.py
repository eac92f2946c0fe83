"""The flags that say how to read prompts, and the ids that an entry stands for."""

import argparse
import contextlib
import warnings
from collections.abc import Iterator, Sequence

from jaxspec.cli.models import LoadedTokenizer
from jaxspec.cli.prompt_file import FORMATS, Entry
from jaxspec.core.types import JsonObject, JsonValue

SAMPLING = ("temperature", "top_k", "top_p", "min_p")
SETTINGS = ("max_new_tokens", "stop", *SAMPLING)
"""The fields with which an entry overrides a flag."""
_FIRST_PART = 2**16
"""A long text is tokenized whole only if this many of its first characters fit the model."""


def add_arguments(group: argparse._ArgumentGroup, *, from_file: bool = True) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add("--system", metavar="TEXT", help="a system message before each prompt")
    add("--raw", action="store_true", help="do not put prompts in the model's chat template")
    if from_file:
        described = "of the --prompts file"
        group.add_argument("--format", choices=FORMATS, default="auto", help=described)


def settings(entry: Entry) -> JsonObject:
    """The `SETTINGS` that an entry gives. Data frames write 12 as 12.0 in a column with gaps."""
    given = {name: entry.fields[name] for name in SETTINGS if entry.fields.get(name) is not None}
    for name in ("max_new_tokens", "top_k"):
        if isinstance(given.get(name), float) and given[name].is_integer():
            given[name] = int(given[name])
    return given


def check(entry: Entry, args: argparse.Namespace, tokenizer: LoadedTokenizer) -> None:
    """Raises if an entry needs a chat template that the tokenizer lacks."""
    is_chat = args.system is not None or entry.fields.get("messages") is not None
    if is_chat and not tokenizer.has_chat_template:
        raise ValueError(f"{args.model} has no chat template, which --system and messages need")


def check_raw_applies(entries: Sequence[Entry], args: argparse.Namespace) -> None:
    if args.raw and all(entry.fields.get("messages") is not None for entry in entries):
        raise ValueError('--raw needs a "prompt"; "messages" always go through the chat template')


def too_long(what: str, context_length: int | None, got: str) -> ValueError:
    return ValueError(
        f"{what} must fit the model's context of {context_length} tokens; got {got}. "
        "--context-length may allow more"
    )


def encode(
    entry: Entry, args: argparse.Namespace, tokenizer: LoadedTokenizer, context_length: int | None
) -> list[int]:
    prompt, messages = entry.fields.get("prompt", ""), entry.fields.get("messages")
    refuse_far_too_long(prompt or _text_in(messages), tokenizer, context_length)
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    if messages is None and tokenizer.has_chat_template and not args.raw:
        messages = [{"role": "user", "content": prompt}]
    if messages is not None:
        return tokenizer.encode_chat(system + messages)
    ids = tokenizer.encode(prompt)
    if len(ids) > 1 and tokenizer.encode(" ")[-1:] == ids[-1:] and ids[-1] in tokenizer.eos:
        warnings.warn(f"the tokenizer of {args.model} ends each prompt with an EOS", stacklevel=1)
    return ids


@contextlib.contextmanager
def naming_in_errors(entry: Entry, args: argparse.Namespace) -> Iterator[None]:
    """Adds the entry's file and place to an error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        where = "" if args.prompts is None else f"{args.prompts}, {entry.place}: "
        raise ValueError(f"{where}{error}") from error


def _text_in(value: JsonValue) -> str:
    """The messages' text, less the assistant's, of which a template may drop the reasoning."""
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    if isinstance(value, dict) and value.get("role") != "assistant":
        return _text_in(value.get("content", value.get("text")))
    return value if isinstance(value, str) else ""


def refuse_far_too_long(text: str, tokenizer: LoadedTokenizer, context_length: int | None) -> None:
    """Raises before all of `text` is tokenized: a megabyte takes a second and hundreds of MB."""
    size = _FIRST_PART
    while context_length is not None and 2 * size < len(text):
        if (count := len(tokenizer.encode(text[:size]))) > context_length:
            got = f"{len(text)} characters, of which the first {size} make {count} tokens"
            raise too_long("a prompt", context_length, got)
        size *= 2
