"""The flags that choose a model, and the model and tokenizer that they stand for."""

import argparse
import contextlib
import warnings
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, TypeAlias

from jaxspec.checkpoints.checkpoint import CheckpointSource
from jaxspec.checkpoints.sampling_defaults import load_sampling_params
from jaxspec.cli.counts import count
from jaxspec.core.checks import FLOAT_DTYPES
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.models.drafting.target_profile import draft_dtype
from jaxspec.ops import backend_info
from jaxspec.ops.backend import BACKENDS
from jaxspec.text.tokenizer import ByteTokenizer, PretrainedTokenizer, load_tokenizer

if TYPE_CHECKING:
    from jaxspec.models.network.transformer import Transformer

LoadedTokenizer: TypeAlias = PretrainedTokenizer | ByteTokenizer

TOY = "toy"
_IDS_COMPARED = 4096


def add_target_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Adds the flags that `read` and `tokenizer` need, and returns their group."""
    group = parser.add_argument_group("model")
    add = group.add_argument
    add("--model", required=True, metavar="NAME", help=f"a hub name, a folder, or `{TOY}`")
    add("--adapter", metavar="NAME", help="a PEFT LoRA adapter to merge into the model")
    add("--dtype", choices=FLOAT_DTYPES, help="default: the checkpoint's; float32 on a CPU")
    add("--widen", action="store_const", const=True, help="load 8- or 4-bit weights as floats")
    add("--context-length", type=count(1), metavar="N", help="tokens, in place of the config's")
    parser.set_defaults(commit=None)
    return group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_target_arguments(parser).add_argument
    add("--window", type=int, metavar="N", help="attend to N tokens only, which changes the output")
    add("--sinks", type=int, default=0, metavar="N", help="of them, N from the very start")
    add("--quantize", choices=("weights", "all"), help="to int8; `all` includes the cache")
    add("--backend", choices=BACKENDS, default="auto")


def prepare(args: argparse.Namespace) -> None:
    """Refuses what can be refused without reading the weights, then calls `pin_commit`."""
    if args.sinks and args.window is None:
        raise ValueError("--sinks needs --window")
    backend_info(args.backend)
    pin_commit(args)


def pin_commit(args: argparse.Namespace) -> None:
    """Sets `args.commit`, so that a hub model's weights, tokenizer and defaults belong together."""
    if args.model != TOY:
        args.commit = CheckpointSource(args.model).commit


def tokenizer(args: argparse.Namespace) -> LoadedTokenizer:
    """The model's tokenizer, whose template prints `args.date` however long the run takes."""
    return _tokenizer_of(args.model, args.commit).with_date(datetime.fromisoformat(args.date))


def sampling_defaults(args: argparse.Namespace) -> SamplingParams:
    """The sampling parameters that the model's publisher recommends."""
    if args.model == TOY:
        raise ValueError("--model-defaults does not apply to the toy models")
    return load_sampling_params(args.model, revision=args.commit)


def read(name: str, args: argparse.Namespace, *, is_draft: bool = False) -> "Transformer":
    from jaxspec.checkpoints.loading import load_model  # Flax takes a while to import.
    from jaxspec.checkpoints.toy import toy_pair

    adapter, commit = (None, None) if is_draft else (args.adapter, args.commit)
    if name != TOY:
        options = {"context_length": args.context_length, "widen": bool(args.widen)}
        return load_model(name, args.dtype, revision=commit, adapter=adapter, **options)
    if adapter is not None:
        raise ValueError("--adapter does not apply to the toy models")
    if args.context_length is not None:
        raise ValueError("--context-length does not apply to the toy models")
    if args.dtype not in (None, "float32"):
        raise ValueError(f"--dtype must be float32 for the toy models; got {args.dtype}")
    return toy_pair()[is_draft]


def load(name: str, args: argparse.Namespace, *, is_draft: bool = False) -> Model:
    """The model, with the quantisation and the window that the flags ask for."""
    from jaxspec.models.quantize import quantize

    model = read(name, args, is_draft=is_draft)
    if args.quantize:
        model = quantize(model, cache=args.quantize == "all")
    return model if args.window is None else model.with_window(args.window, sinks=args.sinks)


def draft_loader(
    args: argparse.Namespace, target: Model, tokenizer: LoadedTokenizer
) -> Callable[[str], Model]:
    """`load` for drafts, in the target's dtype. It warns of one with another tokenizer."""

    def load_draft(name: str) -> Model:
        dtype = args.dtype if name == TOY else draft_dtype(target).name
        draft = load(name, argparse.Namespace(**vars(args) | {"dtype": dtype}), is_draft=True)
        # A draft needs no tokenizer, and one from `jaxspec train` has none.
        with contextlib.suppress(OSError, ValueError, ImportError):
            if _differ(_tokenizer_of(name), tokenizer):
                warnings.warn(
                    f"{name} has another tokenizer than {args.model}, so it will draft badly. "
                    "The output is still exact",
                    stacklevel=1,
                )
        return draft

    return load_draft


def _tokenizer_of(name: str, commit: str | None = None) -> LoadedTokenizer:
    return ByteTokenizer() if name == TOY else load_tokenizer(name, revision=commit)


def _differ(one: LoadedTokenizer, other: LoadedTokenizer) -> bool:
    """Whether ids have other texts. Special tokens often differ within a family, harmlessly."""
    smaller, larger = sorted((one.vocab_size, other.vocab_size))
    ids = range(0, smaller, -(-smaller // _IDS_COMPARED))
    texts = ((one.decode([token]), other.decode([token])) for token in ids)
    return larger > 2 * smaller or any(a and b and a != b for a, b in texts)
