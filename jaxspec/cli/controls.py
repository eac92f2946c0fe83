"""The flags for sampling, processors and stopping, and the objects that they stand for."""

import argparse
import itertools
import json
from pathlib import Path

import jax
import numpy as np

from jaxspec.checkpoints.checkpoint import read_json
from jaxspec.cli.counts import count
from jaxspec.cli.models import LoadedTokenizer, sampling_defaults
from jaxspec.core.checks import static_int
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import Processor
from jaxspec.core.stop import Stop
from jaxspec.core.types import JsonObject
from jaxspec.processors.bad_words import BadWords
from jaxspec.processors.bias import LogitBias
from jaxspec.processors.constraint import Constraint
from jaxspec.processors.min_length import MinLength
from jaxspec.processors.no_repeat import NoRepeatNgram
from jaxspec.processors.penalties import Penalties
from jaxspec.processors.thinking import ThinkingBudget
from jaxspec.processors.top_p_decay import TopPDecay
from jaxspec.text.tokenizer import ByteTokenizer

_END_OF_THOUGHT = "</think>"


def add_arguments(parser: argparse.ArgumentParser, *, stop_strings: bool = True) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, metavar="T", help="0 is greedy; default: 1")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the fewest tokens whose mass reaches P")
    add("--min-p", type=float, metavar="P", help="keep tokens P times as likely as the best")
    add(
        "--model-defaults",
        action="store_true",
        help="default to the publisher's values for these four",
    )
    add("--seed", type=int, default=0, metavar="N", help="default: 0")

    add = parser.add_argument_group("processors").add_argument
    add("--repetition-penalty", type=float, default=1.0, metavar="R", help="off at 1")
    add("--presence-penalty", type=float, default=0.0, metavar="A", help="off at 0")
    add("--frequency-penalty", type=float, default=0.0, metavar="A", help="off at 0")
    add("--no-repeat-ngram", type=count(0), metavar="N", help="no run of N tokens occurs twice")
    add("--min-new-tokens", type=count(0), metavar="N", help="no EOS before N tokens")
    add("--bad-word", action="append", metavar="TEXT", help="ban its tokens; repeatable")
    add("--logit-bias", action="append", type=_bias, metavar="ID=BIAS", help="repeatable")
    add("--top-p-decay", type=float, metavar="D", help="multiply top-p by D after each token")
    add("--top-p-floor", type=float, metavar="P", help="where the decay stops")
    add("--top-p-reset", type=int, metavar="ID", help="the token that restores top-p")

    group = parser.add_argument_group("structured output")
    add = group.add_mutually_exclusive_group().add_argument
    add("--json-schema", type=_schema, metavar="FILE", help="write valid JSON; a file, or the JSON")
    add("--regex", metavar="PATTERN", help="write a full match of this Python pattern")
    add = group.add_argument
    add("--strict-order", action="store_true", help="write keys only in the schema's order")

    add = parser.add_argument_group("reasoning").add_argument
    add("--after", metavar="MARKER", help="a schema or a pattern holds only after this text")
    add(
        "--thinking-budget",
        type=count(0),
        metavar="N",
        help=f"write the marker after N tokens; --after defaults to {_END_OF_THOUGHT}",
    )

    group = parser.add_argument_group("stopping")
    add = group.add_argument
    add("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    if stop_strings:
        add("--stop", action="append", default=[], metavar="TEXT", help="end after it; repeatable")
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--eos", action="append", type=int, metavar="ID", help="in place of the model's; repeatable"
    )
    add("--ignore-eos", action="store_const", const=[], dest="eos", help="run to the limit")


def key(seed: int) -> jax.Array:
    """The key of `--seed`. JAX would silently drop a larger seed's high bits."""
    return jax.random.key(static_int("--seed", seed, 0, 2**32 - 1))


def params(args: argparse.Namespace) -> SamplingParams:
    """The sampling flags that were given, over the library's or the publisher's defaults."""
    defaults = sampling_defaults(args) if args.model_defaults else SamplingParams()
    flags = {name: getattr(args, name) for name in vars(defaults)}
    return defaults.replace(**{name: value for name, value in flags.items() if value is not None})


def stop(args: argparse.Namespace, model: Model, tokenizer: LoadedTokenizer) -> Stop:
    return Stop(eos=_eos(args, model, tokenizer))


def ban_unknown_ids(
    args: argparse.Namespace, model: Model, tokenizer: LoadedTokenizer
) -> list[Processor]:
    """A ban on the columns of the model's head that stand for no token, if it has any."""
    unknown = set(tokenizer.unknown_ids(model.vocab_size)) - set(_eos(args, model, tokenizer))
    bias = np.zeros(model.vocab_size, np.float32)
    bias[list(unknown)] = -np.inf
    return [LogitBias(bias)] if unknown else []


def _eos(args: argparse.Namespace, model: Model, tokenizer: LoadedTokenizer) -> list[int]:
    eos = args.eos
    if eos is None:
        eos = sorted({*model.eos, *(token for token in tokenizer.eos if token < model.vocab_size)})
    if eos or (args.json_schema is None and args.regex is None):
        return eos
    if args.eos is None and isinstance(tokenizer, ByteTokenizer):
        return [0]  # Text never has this byte.
    raise ValueError("--json-schema and --regex need an EOS to end the text with; pass --eos ID")


def processors(args: argparse.Namespace, tokenizer: LoadedTokenizer) -> list[Processor]:
    """The processors that the flags turn on."""
    chosen = []
    if args.logit_bias:
        chosen.append(LogitBias(dict(args.logit_bias)))
    penalties = Penalties(args.repetition_penalty, args.presence_penalty, args.frequency_penalty)
    if penalties != Penalties():
        chosen.append(penalties)
    if args.min_new_tokens:
        chosen.append(MinLength(args.min_new_tokens))
    if args.bad_word:
        words = (ids for word in args.bad_word for ids in _spellings(word, tokenizer))
        chosen.append(BadWords([*map(list, dict.fromkeys(words))]))
    if args.no_repeat_ngram:
        chosen.append(NoRepeatNgram(args.no_repeat_ngram))
    if args.top_p_decay is not None:
        floor = TopPDecay.floor if args.top_p_floor is None else args.top_p_floor
        chosen.append(TopPDecay(args.top_p_decay, floor, args.top_p_reset))
    elif args.top_p_floor is not None or args.top_p_reset is not None:
        raise ValueError("--top-p-floor and --top-p-reset need --top-p-decay")
    return chosen + _structure(args, tokenizer)


def _structure(args: argparse.Namespace, tokenizer: LoadedTokenizer) -> list[Processor]:
    """The budget and the constraint, which share one marker."""
    chosen, after = [], args.after
    if args.thinking_budget is not None:
        after = _END_OF_THOUGHT if after is None else after
        chosen.append(ThinkingBudget(args.thinking_budget, after, tokenizer))
    if (schema := args.json_schema) is not None:
        chosen.append(
            Constraint.json(schema, tokenizer, after=after, strict_order=args.strict_order)
        )
    elif args.strict_order:
        raise ValueError("--strict-order needs --json-schema")
    if args.regex is not None:
        chosen.append(Constraint.regex(args.regex, tokenizer, after=after))
    if after is not None and not chosen:
        raise ValueError("--after needs --json-schema, --regex or --thinking-budget")
    return chosen


def _schema(text: str) -> JsonObject:
    """Reads the schema while parsing, so that a resumed run compares it, not its file's name."""
    try:
        is_inline = text.lstrip().startswith("{")
        return json.loads(text) if is_inline else read_json(Path(text).expanduser())
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"must be a JSON schema or its file: {error}") from None


def _spellings(word: str, tokenizer: LoadedTokenizer) -> list[tuple[int, ...]]:
    """The ids of `word`, with and without a space before it.

    SentencePiece puts a space before any text, so the word is also encoded after other text.
    """
    around, found = set(tokenizer.encode("")), []
    closing = len([*itertools.takewhile(around.__contains__, tokenizer.encode("a")[::-1])])
    for text, lead in itertools.product((word, f" {word}"), ("", "\n", ".", "a", "0")):
        before, ids = (tokenizer.encode(each)[: -closing or None] for each in (lead, lead + text))
        if ids[: len(before)] == before and ids != before:  # Unless the lead has merged with it.
            found.append(tuple(ids[len(before) :]))
    if not (word and found):
        raise ValueError(f"--bad-word must have at least one token; got {word!r}")
    return found


def _bias(text: str) -> tuple[int, float]:
    token, _, value = text.partition("=")
    try:
        return int(token), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be ID=BIAS, as in 13=-5; got {text!r}") from None
