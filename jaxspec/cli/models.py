"""The flags that choose a model, and the model and tokenizer that they stand for."""

import argparse
from typing import Any

from jaxspec.core.checks import FLOAT_DTYPES
from jaxspec.models.tokenizer import ByteTokenizer, load_tokenizer
from jaxspec.ops.backend import BACKENDS, backend_info

_TOY = "toy"


def add_target_arguments(parser: argparse.ArgumentParser) -> Any:
    """Adds the flags that `read` and `tokenizer` need, and returns their group."""
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", required=True, metavar="NAME", help=f"a hub name, a folder, or `{_TOY}`")
    add("--dtype", choices=FLOAT_DTYPES, default="float32", help="default: float32")
    return group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_target_arguments(parser).add_argument
    add("--window", type=int, metavar="N", help="attend to N tokens only, which changes the output")
    add("--sinks", type=int, default=0, metavar="N", help="of them, N from the very start")
    add("--backend", choices=BACKENDS, default="auto")


def check(args: argparse.Namespace) -> None:
    """Refuses what can be refused without reading the weights."""
    if args.sinks and args.window is None:
        raise ValueError("--sinks needs --window")
    backend_info(args.backend)


def tokenizer(args: argparse.Namespace) -> Any:
    return ByteTokenizer() if args.model == _TOY else load_tokenizer(args.model)


def read(name: str, args: argparse.Namespace, *, is_draft: bool = False) -> Any:
    from jaxspec.models.loading import load_model  # Flax takes a while to import.
    from jaxspec.models.toy import toy_pair

    if name == _TOY and args.dtype != "float32":
        raise ValueError(f"--dtype must be float32 for the toy models; got {args.dtype}")
    return toy_pair()[is_draft] if name == _TOY else load_model(name, dtype=args.dtype)


def load(name: str, args: argparse.Namespace, *, is_draft: bool = False) -> Any:
    """The model, with the window that the flags ask for."""
    model = read(name, args, is_draft=is_draft)
    return model if args.window is None else model.with_window(args.window, sinks=args.sinks)
