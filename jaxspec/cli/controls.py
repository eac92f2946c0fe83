"""The flags for sampling, processors and stopping, and the objects that they stand for."""

import argparse
from typing import Any

import jax

from jaxspec.cli.counts import count
from jaxspec.core.checks import static_int
from jaxspec.core.params import SamplingParams
from jaxspec.core.stop import Stop
from jaxspec.processors.bad_words import BadWords
from jaxspec.processors.bias import LogitBias
from jaxspec.processors.min_length import MinLength
from jaxspec.processors.no_repeat import NoRepeatNgram
from jaxspec.processors.penalties import Penalties
from jaxspec.processors.top_p_decay import TopPDecay


def add_arguments(parser: argparse.ArgumentParser, *, stop_strings: bool = True) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy; default: 1")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the fewest tokens whose mass reaches P")
    add("--min-p", type=float, metavar="P", help="keep tokens P times as likely as the best")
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


def key(seed: int) -> Any:
    """The key of `--seed`. JAX would silently drop a larger seed's high bits."""
    return jax.random.key(static_int("--seed", seed, 0, 2**32 - 1))


def params(args: argparse.Namespace) -> SamplingParams:
    return SamplingParams(args.temperature, args.top_k, args.top_p, args.min_p)


def stop(args: argparse.Namespace) -> Stop:
    return Stop(eos=args.eos)


def processors(args: argparse.Namespace, tokenizer: Any) -> list[Any]:
    """Only those that the flags turn on."""
    chosen = []
    if args.logit_bias:
        chosen.append(LogitBias(dict(args.logit_bias)))
    penalties = Penalties(args.repetition_penalty, args.presence_penalty, args.frequency_penalty)
    if penalties != Penalties():
        chosen.append(penalties)
    if args.min_new_tokens:
        chosen.append(MinLength(args.min_new_tokens))
    if args.bad_word:
        # Most tokenizers spell a word differently after a space.
        spellings = [text for word in args.bad_word for text in (word, word and f" {word}")]
        chosen.append(BadWords([_bare_ids(tokenizer, text) for text in spellings]))
    if args.no_repeat_ngram:
        chosen.append(NoRepeatNgram(args.no_repeat_ngram))
    if args.top_p_decay is not None:
        floor = TopPDecay.floor if args.top_p_floor is None else args.top_p_floor
        chosen.append(TopPDecay(args.top_p_decay, floor, args.top_p_reset))
    elif args.top_p_floor is not None or args.top_p_reset is not None:
        raise ValueError("--top-p-floor and --top-p-reset need --top-p-decay")
    return chosen


def _bare_ids(tokenizer: Any, text: str) -> list[int]:
    """The ids of `text`, without the special tokens that `encode` puts around a prompt."""
    around = set(tokenizer.encode(""))
    return [token for token in tokenizer.encode(text) if token not in around]


def _bias(text: str) -> tuple[int, float]:
    token, _, value = text.partition("=")
    try:
        return int(token), float(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be ID=BIAS, as in 13=-5; got {text!r}") from None
