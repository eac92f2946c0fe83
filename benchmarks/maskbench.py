"""How many of MaskBench's real schemas a `Constraint` gets right, beside llguidance.

A schema passes if it compiles, and each of its instances is allowed exactly if it is valid. The
folder is `maskbench/data` of github.com/guidance-ai/jsonschemabench.

    python -m benchmarks.maskbench FOLDER [--count 300] [--seed 0] [--tokenizer NAME]
"""

import argparse
import functools
import json
import random
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxspec as js
from benchmarks.generation.timing import print_table
from jaxspec.core.checks import import_extra
from jaxspec.core.types import JsonValue
from jaxspec.grammar.spellings import as_spellings
from jaxspec.grammar.stack import START, Tables
from jaxspec.grammar.token_automaton import END

PASSES, REFUSED, BANS_ORDER, BANS, ALLOWS = VERDICTS = (
    "Passes",
    "Refused",
    "Bans a valid order of keys",
    "Bans a valid value, in every order tried",
    "Allows an invalid value",
)
Tokenizer = js.ByteTokenizer | js.PretrainedTokenizer
Reader = Callable[[str], int]
"""Gives the number of a text's bytes that are allowed, and one more if it may end there."""

_CHUNK, _SECONDS_TO_SEARCH = 256, 10


@jax.jit
def read_chunk(tables: Tables, stack: jax.Array, classes: jax.Array) -> js.PyTree:
    return jax.lax.scan(tables.after, stack, classes)


def our_reader(schema: JsonValue, tokenizer: Tokenizer) -> Reader:
    constraint = js.Constraint.json(schema, tokenizer)
    tables = Tables(jnp.asarray(constraint._entries[0]), jnp.asarray(constraint._columns[0]))

    def read(text: str) -> int:
        ids, stack = encoded(text, tokenizer), START
        classes = np.array([*np.asarray(constraint._classes)[0, ids], END], np.int32)
        classes = np.pad(classes, (0, _CHUNK - len(classes) % _CHUNK), constant_values=-1)
        for index, chunk in enumerate(classes.reshape(-1, _CHUNK)):
            stack, allowed = read_chunk(tables, stack, chunk)
            if not np.all(allowed):
                return num_bytes(ids, index * _CHUNK + int(np.argmin(allowed)), tokenizer)
        raise AssertionError("the padding is never allowed")

    return read


def their_reader(schema: JsonValue, tokenizer: Tokenizer) -> Reader:
    """Its verdicts do not depend on the tokenizer, so it reads bytes."""
    llguidance = import_extra("llguidance", "This benchmark", "bench")
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    start = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0)
    if start.is_error():
        raise ValueError(start.get_error())

    def read(text: str) -> int:
        matcher, data = start.deep_copy(), text.encode()
        count = matcher.try_consume_tokens(list(data))
        return count + (count == len(data) and matcher.is_accepting())

    return read


def encoded(text: str, tokenizer: Tokenizer) -> list[int]:
    return [each for each in tokenizer.encode(text) if tokenizer.token_bytes[each]]


def num_bytes(ids: list[int], count: int, tokenizer: Tokenizer) -> int:
    return sum(len(tokenizer.token_bytes[each]) for each in ids[:count]) + (count > len(ids))


def dumps(value: JsonValue) -> str:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


def is_allowed(read: Reader, text: str) -> bool:
    return read(text) > len(text.encode())


def allows_some_order(read: Reader, value: JsonValue) -> bool:
    """Searches for an order of the keys, moving one key at a time to where reading gets further."""

    def moved(value: JsonValue, at: int) -> Iterator[JsonValue]:
        """`value` with one member earlier, in an object that the byte `at` of its text is in."""
        if not isinstance(value, dict | list):
            return
        is_dict, start = isinstance(value, dict), 1
        items = [*value.items()] if isinstance(value, dict) else [*enumerate(value)]
        for index, (key, item) in enumerate(items):
            size = len(dumps(item).encode())
            start += len(dumps(key).encode()) + 2 if is_dict else 0
            if at < start + size + 2 or index == len(items) - 1:
                for inner in moved(item, at - start) if at >= start else ():
                    changed = [*items[:index], (key, inner), *items[index + 1 :]]
                    yield dict(changed) if is_dict else [each for _, each in changed]
                for source in range(index, len(items)) if is_dict else ():
                    rest = items[:source] + items[source + 1 :]
                    places = range(min(index + 1, source))
                    yield from (dict([*rest[:x], items[source], *rest[x:]]) for x in places)
                return
            start += size + 2

    seen, best = {dumps(value)}, [(read(dumps(value)), value)]
    deadline = time.process_time() + _SECONDS_TO_SEARCH
    while best:
        reached, value = best.pop()
        if reached > len(dumps(value).encode()):
            return True
        for other in moved(value, reached):
            if time.process_time() > deadline:
                return False
            if (text := dumps(other)) not in seen:
                seen.add(text)
                best.append((read(text), other))
        best.sort(key=lambda each: each[0])
    return False


def verdict(case: JsonValue, make_reader: Callable[[JsonValue], Reader]) -> tuple[str, float]:
    """The verdict on one schema, and the seconds of CPU that it took to compile or refuse."""
    start = time.process_time()
    try:
        read = make_reader(case["schema"])
    except ValueError:
        return REFUSED, time.process_time() - start
    seconds, tests = time.process_time() - start, case.get("tests", [])
    wrong = [each for each in tests if is_allowed(read, dumps(each["data"])) != each["valid"]]
    if not all(each["valid"] for each in wrong):
        return ALLOWS, seconds
    if not all(allows_some_order(read, each["data"]) for each in wrong):
        return BANS, seconds
    return BANS_ORDER if wrong else PASSES, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="A Constraint on MaskBench.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizer", help="a hub name or a folder; by default, bytes")
    args = parser.parse_args()
    tokenizer = js.load_tokenizer(args.tokenizer) if args.tokenizer else js.ByteTokenizer()
    as_spellings(tokenizer)
    warnings.simplefilter("ignore")

    readers = {"jaxspec": our_reader, "llguidance": their_reader}
    results: dict[str, list[tuple[str, float]]] = {name: [] for name in readers}
    for path in random.Random(args.seed).sample(sorted(args.folder.glob("*.json")), args.count):
        case = json.loads(path.read_text())
        for name, reader in readers.items():
            results[name].append(verdict(case, functools.partial(reader, tokenizer=tokenizer)))
        if results["jaxspec"][-1][0] != PASSES:
            print(path.name, results["jaxspec"][-1][0], sep=": ", flush=True)

    counts = [Counter(each for each, _ in own) for own in results.values()]
    rows = ([each, *(f"{own[each] / args.count:.1%}" for own in counts)] for each in VERDICTS)
    print_table(f"{args.count} schemas", ["", *readers], rows)
    seconds = np.percentile([each for _, each in results["jaxspec"]], [50, 90, 100])
    print("Seconds to build: median {:.2f}, 90th percentile {:.2f}, most {:.2f}".format(*seconds))


if __name__ == "__main__":
    main()
