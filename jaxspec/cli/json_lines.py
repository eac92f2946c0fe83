"""Writes completions as JSON Lines, each as soon as it is finished."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from jaxspec.cli.prompt_file import Entry
from jaxspec.core.progress import progress_bar
from jaxspec.core.sequences import FinishReason
from jaxspec.decoding.many import Completion

_SCORES = ("logprobs", "raw_logprobs", "top_tokens", "top_logprobs", "top_raw_logprobs")


def write(completions: Iterable[Completion], entries: Sequence[Entry]) -> int:
    """Returns the exit status: 1 if a completion was invalid, though the rest are written."""
    failed, bar = [], progress_bar(None)
    for completion in completions:
        entry = entries[completion.index]
        record = _record(completion, entry)
        with bar.external_write_mode():
            print(json.dumps(record), flush=True)
        if "error" in record:
            failed.append(f"line {entry.line}: {record['error']}")
    if failed:
        print(
            f"jaxspec generate: error: {len(failed)} failed; the first, {failed[0]}",
            file=sys.stderr,
        )
    return int(bool(failed))


def _record(completion: Completion, entry: Entry) -> dict[str, Any]:
    record = {
        "index": completion.index,
        "sample": completion.sample,
        "input": entry.fields,
        "text": completion.text,
        "tokens": completion.tokens,
        "finish_reason": completion.finish_reason.name.lower(),
    }
    if completion.finish_reason == FinishReason.INVALID:
        record["error"] = completion.error or "the logits held a NaN, or every token was banned"
    output = completion.output
    if output is not None and output.logprobs is not None:
        record["cumulative_logprob"] = float(output.cumulative_logprobs[0])
        for name in _SCORES:
            if (scores := getattr(output, name)) is not None:
                record[name] = _finite(scores[0, : len(completion.tokens)].tolist())
    return record


def _finite(value: Any) -> Any:
    """JSON has no infinity, so a token that a filter dropped has the log-prob null."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return value if math.isfinite(value) else None
