"""Writes completions as JSON Lines, each as soon as it is finished."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import TextIO

from jaxspec.cli.prompt_file import Entry
from jaxspec.core.progress import progress_bar
from jaxspec.core.sequences import FinishReason
from jaxspec.core.types import JsonObject, JsonValue
from jaxspec.scheduling.jobs import Completion

NO_VALID_TOKEN = "the logits held a NaN, or every token was banned"
_SCORES = ("logprobs", "raw_logprobs", "top_tokens", "top_logprobs", "top_raw_logprobs")


def write(completions: Iterable[Completion], entries: Sequence[Entry], file: TextIO) -> list[str]:
    """Returns a note on each completion that was invalid."""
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
    """JSON has no NaN or infinity, so these are null, as for a token that a filter dropped."""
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
        record["error"] = completion.error or NO_VALID_TOKEN
    output = completion.output
    if output is not None and output.logprobs is not None:
        record["cumulative_logprob"] = float(output.cumulative_logprobs[0])
        for name in _SCORES:
            if (scores := getattr(output, name)) is not None:
                record[name] = scores[0, : len(completion.tokens)].tolist()
    return record
