"""Prints results as they come: one answer as text, or many as JSON Lines."""

import json
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from jaxspec.cli.prompt_file import Entry
from jaxspec.core.progress import progress_bar
from jaxspec.core.sequences import FinishReason
from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.decoding.output import Completion
from jaxspec.decoding.reading import Chunk

_NO_VALID_TOKEN = "the logits held a NaN, or every token was banned"
_SCORES = ("logprobs", "raw_logprobs", "top_tokens", "top_logprobs", "top_raw_logprobs")
_WAITING = "Preparing. A first round compiles, which can take minutes."


def report(command: str, kind: str, message: object) -> None:
    """Prints an error or a warning as one line."""
    print(f"jaxspec {command}: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def print_text(chunks: Iterator[Chunk]) -> None:
    """Streams the text to standard output, and a summary to standard error."""
    with progress_bar(None)(bar_format=_WAITING):
        first = last = next(chunks)
    print(first.text, end="", flush=True)
    start = time.perf_counter()  # The first round also compiles and prefills.
    count = len(first.tokens)
    for last in chunks:
        count += len(last.tokens)
        print(last.text, end="", flush=True)
    seconds = time.perf_counter() - start
    print(flush=True)
    if last.finish_reason == FinishReason.INVALID or last.output is None:
        raise ValueError(_NO_VALID_TOKEN)
    output = last.output
    facts = [f"{count} tokens", f"ended by {last.finish_reason.name}"]
    tested = output.stats.reached_by_depth
    if tested.any():
        facts.append(f"{float(output.tokens_per_round):.2f} tokens a round")
        facts.append(f"{float(output.stats.acceptance_rate):.0%} of drafts accepted")
    elif tested.size:
        facts.append("no drafts, as none was found or worth its time")
    if last is not first:
        facts.append(f"{(count - len(first.tokens)) / seconds:.1f} tokens/s")
    print(f"[{', '.join(facts)}]", file=sys.stderr)


def print_json_lines(
    completions: Iterable[Completion], entries: Sequence[Entry], file: TextIO
) -> list[str]:
    """Prints each completion as soon as it is finished. Returns a note on each invalid one."""
    failures, bar = [], progress_bar(None)
    for completion in completions:
        record = finite(_record(completion, entries[completion.index]))
        with bar.external_write_mode(file):
            print(json.dumps(record) + "\n", end="", file=file, flush=True)
        failures += failures_in(record, entries)
    return failures


def failures_in(record: JsonObject, entries: Sequence[Entry]) -> list[str]:
    """The record's error, if it has one, with its prompt's place."""
    return [f"{entries[record['index']].place}: {record['error']}"] if "error" in record else []


def finite(value: JsonValue) -> JsonValue:
    """`value` with null for each NaN or infinity, which JSON lacks. A filtered token has one."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _record(completion: Completion, entry: Entry) -> JsonObject:
    record = {
        "index": completion.index,
        "sample": completion.sample,
        "input": entry.fields,
        "text": completion.text,
        "tokens": completion.tokens,
        "finish_reason": completion.finish_reason.name.lower(),
    }
    if completion.finish_reason == FinishReason.INVALID:
        record["error"] = completion.error or _NO_VALID_TOKEN
    output = completion.output
    if output is not None and output.logprobs is not None:
        record["cumulative_logprob"] = float(output.cumulative_logprobs[0])
        for name in _SCORES:
            if (scores := getattr(output, name)) is not None:
                record[name] = scores[0, : len(completion.tokens)].tolist()
    return record
