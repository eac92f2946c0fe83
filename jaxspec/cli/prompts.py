"""The flags that say how to read prompts, and the ids that an entry stands for."""

import argparse
import contextlib
import warnings
from collections.abc import Iterator

from jaxspec.cli.models import LoadedTokenizer
from jaxspec.cli.prompt_file import FORMATS, Entry
from jaxspec.core.types import JsonObject, JsonValue

SAMPLING = ("temperature", "top_k", "top_p", "min_p")
SETTINGS = ("max_new_tokens", "stop", *SAMPLING)
"""The fields with which an entry overrides a flag."""
_LONG = 2**16
"""Characters. A longer text is tokenized whole only if its beginning fits the model."""


def add_arguments(group: argparse._ArgumentGroup, *, from_file: bool = True) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add("--system", metavar="TEXT", help="a system message before each prompt")
    add("--raw", action="store_true", help="do not apply the model's chat template")
    if from_file:
        described = "of the --prompts file"
        group.add_argument("--format", choices=FORMATS, default="auto", help=described)


def settings(entry: Entry) -> JsonObject:
    """Those that it gives. Data frames write a column of integers as 12.0 if it has gaps."""
    given = {name: entry.fields[name] for name in SETTINGS if entry.fields.get(name) is not None}
    for name in ("max_new_tokens", "top_k"):
        if isinstance(given.get(name), float) and given[name].is_integer():
            given[name] = int(given[name])
    return given


def check(entry: Entry, args: argparse.Namespace, tokenizer: LoadedTokenizer) -> None:
    """Refuses what can be refused without the model."""
    is_chat = args.system is not None or entry.fields.get("messages") is not None
    if is_chat and not tokenizer.has_chat_template:
        raise ValueError(f"{args.model} has no chat template, which --system and messages need")


def encode(
    entry: Entry, args: argparse.Namespace, tokenizer: LoadedTokenizer, context_length: int | None
) -> list[int]:
    prompt, messages = entry.fields.get("prompt", ""), entry.fields.get("messages")
    if context_length is not None:
        _refuse_far_too_long(prompt or _text_in(messages), tokenizer, context_length)
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    if messages is not None:
        return tokenizer.encode_chat(system + messages)
    if tokenizer.has_chat_template and not args.raw:
        return tokenizer.encode_chat([*system, {"role": "user", "content": prompt}])
    ids = tokenizer.encode(prompt)
    if len(ids) > 1 and tokenizer.encode(" ")[-1:] == ids[-1:] and ids[-1] in tokenizer.eos:
        warnings.warn(f"the tokenizer of {args.model} ends each prompt with an EOS", stacklevel=1)
    return ids


@contextlib.contextmanager
def blaming(entry: Entry, args: argparse.Namespace) -> Iterator[None]:
    """Adds the entry's file and place to an error."""
    try:
        yield
    except (ValueError, TypeError) as error:
        where = "" if args.prompts is None else f"{args.prompts}, {entry.place}: "
        raise ValueError(f"{where}{error}") from error


def _text_in(value: JsonValue) -> str:
    """What a template is sure to show of messages. It may drop an assistant's reasoning."""
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    if isinstance(value, dict) and value.get("role") != "assistant":
        return _text_in(value.get("content", value.get("text")))
    return value if isinstance(value, str) else ""


def _refuse_far_too_long(text: str, tokenizer: LoadedTokenizer, context_length: int) -> None:
    """A megabyte takes a second and hundreds of megabytes to tokenize."""
    size = _LONG
    while 2 * size < len(text):
        if (count := len(tokenizer.encode(text[:size]))) > context_length:
            raise ValueError(
                f"a prompt must fit the model's context of {context_length} tokens; got "
                f"{len(text)} characters, of which the first {size} make {count} tokens"
            )
        size *= 2
