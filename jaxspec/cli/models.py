"""The flags that choose a model, and the model and tokenizer that they stand for."""

import argparse
from typing import Any

from jaxspec.models.tokenizer import ByteTokenizer, load_tokenizer
from jaxspec.ops import backend_info

_TOY = "toy"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", required=True, metavar="NAME", help=f"a hub name, a folder, or `{_TOY}`")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    add("--window", type=int, metavar="N", help="attend to N tokens only, which changes the output")
    add("--sinks", type=int, default=0, metavar="N", help="of them, N from the very start")
    add("--backend", choices=("auto", "xla", "pallas"), default="auto")


def check(args: argparse.Namespace) -> None:
    """Refuses what can be refused without reading the weights."""
    if args.sinks and args.window is None:
        raise ValueError("--sinks needs --window")
    backend_info(args.backend)


def tokenizer(args: argparse.Namespace) -> Any:
    return ByteTokenizer() if args.model == _TOY else load_tokenizer(args.model)


def load(name: str, args: argparse.Namespace, is_draft: bool = False) -> Any:
    from jaxspec.models.loading import load_model  # Flax takes a while to import.
    from jaxspec.models.toy import toy_pair

    if name == _TOY and args.dtype != "float32":
        raise ValueError(f"--dtype must be float32 for the toy models; got {args.dtype}")
    model = toy_pair()[is_draft] if name == _TOY else load_model(name, dtype=args.dtype)
    return model if args.window is None else model.with_window(args.window, sinks=args.sinks)
