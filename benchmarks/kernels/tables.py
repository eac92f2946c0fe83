"""Turns the records into Markdown tables."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.kernels import cases
from benchmarks.kernels.cases import KINDS, OPERATIONS, OTHER_SIZES, TOP_K_TOP_P, TOP_P, Case

# How many times as fast as a rival each operation aims to be, on real rows and on the others.
_SPEEDUP_GOALS = {
    "top-p": ("FlashInfer", 4, 2),
    "top-k + top-p": ("FlashInfer", 2, 1.5),
    "accept_drafts": ("FlashInfer", 5, 3),
    "accept_drafts, top-p": ("FlashInfer", 5, 3),
    "mask_logits, top-k": ("FlashInfer", 1, 1),
    "sorted_candidates": ("XLA", 4, 4),
}
# How many reads of the logits each may cost, from batch 64 up.
_READ_GOALS = {"sorted_candidates": 6, "no filter": 1.5, "greedy": 1.5, "min-p": 1.5}
# What each step on float32 rows is compared with, and the most that it may cost, from batch 64 up.
_DECODING_GOALS = {
    "logprobs": ("top-p", 1.6),
    "score": ("one read", 3),
    "mask": ("one read", 4.5),
    "block": ("accept_drafts, top-p", 1.4),
    "tree": ("verify_match, 16 nodes, top-p", 2.5),
}

Line = Sequence[str]


class Results:
    """The best time of each family on each case, or NaN where none was measured."""

    def __init__(self, records: list[dict[str, Any]]) -> None:
        self.records = records
        self._timed = defaultdict(list)
        for record in records:
            if "family" in record:
                case = Case(**{f.name: record[f.name] for f in dataclasses.fields(Case)})
                self._timed[replace(case, rivals=True), record["family"]].append(record)

    def time(self, case: Case, family: str = "jaxspec", field: str = "time") -> float:
        found = self._timed[replace(case, rivals=True), family]
        return min((record[field] for record in found), default=math.nan)

    def batches(self) -> list[int]:
        """Those at which the usual rows were measured, against rivals or for cliffs."""
        tried = {record["batch"] for record in self.records if record.get("rows") == "flat"}
        return [b for b in sorted(tried) if not math.isnan(self.time(replace(TOP_P, batch=b)))]


def tables(results: Results) -> str:
    """Figures that miss their goal are bold."""
    batches = [f"Batch {batch}" for batch in results.batches()]
    few = [f"Batch {batch}" for batch in cases.FEW_BATCHES]
    sizes = [f"V = {size:,}" for size in OTHER_SIZES]
    sections = {
        "Times as fast as the best rival": (
            ["Operation", "Rival", "Rows", "Goal", *batches],
            _speedups,
        ),
        "Cost in reads of the logits": (["Operation", "Rows", "Goal", *batches], _reads),
        "Microseconds on real rows": (["Operation", "Contender", *batches], _times),
        "Hard cases, as multiples of real rows (goal: 5)": (
            ["Filter", "Rows", *batches],
            _cliffs,
        ),
        "With log-probs, as multiples of without (goal: 2)": (
            ["Operation", "Rows", *batches],
            _logprobs,
        ),
        "Float32 at V = 151,936, in microseconds and as multiples": (
            ["Operation", "Against", "Goal", *few],
            _decoding,
        ),
        "The XLA twins, in microseconds": (
            ["Operation", "Logits", "Rows", "Time", *few],
            _twins,
        ),
        "Other shapes at batch 256, in microseconds": (
            ["Operation", "Contender", "float32", *sizes],
            _shapes,
        ),
        "Other sizes, as multiples of as many bytes at 131,072 (goal: 1.5)": (
            ["Operation", *sizes],
            _sizes,
        ),
        "Compilation and memory at batch 256": (
            ["Step", "Seconds", "Scratch, of the logits"],
            _resources,
        ),
        "Top-p on a CPU (goal: 3 times as fast)": (
            [
                "Logits",
                "Rows",
                "Batch",
                "Milliseconds",
                "Against sorting",
                "Against transformers",
                "With log-probs, in `logsumexp`s",
            ],
            _cpu,
        ),
    }
    text = ""
    for title, (header, lines) in sections.items():
        if body := list(lines(results)):
            rows = [header, ["---"] * len(header), *body]
            text += f"### {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows) + "\n"
    return text


def _figure(value: float, *, least: float = -math.inf, most: float = math.inf) -> str:
    if math.isnan(value):
        return ""
    text = f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
    return text if least <= value <= most else f"**{text}**"


def _across(results: Results, case: Case, **changes: Any) -> list[Case]:
    return [replace(case, batch=batch, **changes) for batch in results.batches()]


def _speedups(results: Results) -> Iterable[Line]:
    for case in OPERATIONS:
        if case.name in _SPEEDUP_GOALS:
            rival, on_real, on_others = _SPEEDUP_GOALS[case.name]
            for rows in KINDS:
                goal = on_real if rows == "real" else on_others
                ratios = [
                    results.time(c, rival) / results.time(c)
                    for c in _across(results, case, rows=rows)
                ]
                yield from _line(
                    [case.name, rival, rows, str(goal)], [_figure(r, least=goal) for r in ratios]
                )


def _reads(results: Results) -> Iterable[Line]:
    for case in OPERATIONS:
        for rows in KINDS if case.name in _READ_GOALS else ():
            goal = _READ_GOALS[case.name]
            cells = [
                _figure(
                    results.time(c) / results.time(c, "read"),
                    most=goal if c.batch >= 64 else math.inf,
                )
                for c in _across(results, case, rows=rows)
            ]
            yield from _line([case.name, rows, str(goal)], cells)


def _times(results: Results) -> Iterable[Line]:
    contenders = [("jaxspec", "jaxspec", "time"), ("jaxspec, wall", "jaxspec", "wall")]
    contenders += [(family, family, "time") for family in ("FlashInfer", "XLA")]
    yield from _line(
        ["one read", ""], [_figure(results.time(c, "read")) for c in _across(results, TOP_P)]
    )
    for case in OPERATIONS:
        for label, *which in contenders:
            yield from _line(
                [case.name, label],
                [_figure(results.time(c, *which)) for c in _across(results, case)],
            )


def _cliffs(results: Results) -> Iterable[Line]:
    for case in cases.HARD_CASES:
        usual = TOP_K_TOP_P if case.top_k else TOP_P
        pairs = zip(_across(results, case), _across(results, usual), strict=True)
        label = (f"k = {case.top_k:,}, " if case.top_k else "") + f"p = {case.top_p}"
        yield from _line(
            [label, case.rows],
            [_figure(results.time(a) / results.time(b), most=5) for a, b in pairs],
        )


def _logprobs(results: Results) -> Iterable[Line]:
    for case in cases.LOGPROB_CASES:
        ratios = [
            results.time(replace(c, step="logprobs")) / results.time(c)
            for c in _across(results, case)
        ]
        yield from _line([case.name, case.rows], [_figure(ratio, most=2) for ratio in ratios])


def _decoding(results: Results) -> Iterable[Line]:
    def times(case: Case, family: str = "jaxspec") -> list[float]:
        shaped = replace(case, **cases.DECODING_SHAPE)
        return [results.time(replace(shaped, batch=batch), family) for batch in cases.FEW_BATCHES]

    yardsticks = {case.name: times(case) for case in cases.DECODING_CASES}
    yardsticks["one read"] = times(TOP_P, "read")
    yield from _line(["one read", "", ""], list(map(_figure, yardsticks["one read"])))
    for case in cases.DECODING_CASES:
        against, goal = _DECODING_GOALS.get(case.step, ("one read", math.inf))
        cells = [
            _figure(time)
            and f"{_figure(time)} ({_figure(time / other, most=goal if batch >= 64 else math.inf)})"
            for batch, time, other in zip(
                cases.FEW_BATCHES, times(case), yardsticks[against], strict=True
            )
        ]
        yield from _line([case.name, against, f"{goal}" if goal < math.inf else ""], cells)
        for peer in ("FlashInfer", "vLLM"):
            yield from _line(
                [f"{case.name}: {peer}", "", ""], list(map(_figure, times(case, peer)))
            )


def _twins(results: Results) -> Iterable[Line]:
    contenders = {"kernels": ("jaxspec", "time"), "wall": ("jaxspec", "wall")}
    for first in cases.twins((1,)):
        each = [replace(first, batch=batch) for batch in cases.FEW_BATCHES]
        labels = [first.name, f"{first.dtype}, {first.vocab_size:,}", first.rows]
        peers = {"FlashInfer": ("FlashInfer", "time")} if first.rows == "real" else {}
        for label, which in (contenders | peers).items():
            yield from _line([*labels, label], [_figure(results.time(c, *which)) for c in each])


def _shapes(results: Results) -> Iterable[Line]:
    for case in OPERATIONS:
        shaped = [replace(case, batch=256, **change) for change in cases.OTHER_SHAPES]
        for family in ("jaxspec", "FlashInfer"):
            yield from _line(
                [case.name, family], [_figure(results.time(c, family)) for c in shaped]
            )


def _sizes(results: Results) -> Iterable[Line]:
    for case in OPERATIONS:
        ratios = [
            results.time(replace(case, batch=256, vocab_size=size))
            / results.time(replace(case, batch=cases.equal_batch(size)))
            for size in OTHER_SIZES
        ]
        yield from _line([case.name], [_figure(ratio, most=1.5) for ratio in ratios])


def _resources(results: Results) -> Iterable[Line]:
    for record in results.records:
        if "scratch" in record:
            yield [
                record["step"],
                _figure(record["compile_seconds"], most=5),
                f"{record['scratch']:.1%}",
            ]


def _cpu(results: Results) -> Iterable[Line]:
    for case in cases.CPU_CASES:
        ratios = [
            results.time(case, rival) / results.time(case) for rival in ("sorting", "transformers")
        ]
        cells = [_figure(results.time(case) / 1000), *(_figure(r, least=3) for r in ratios)]
        cells.append(
            _figure(results.time(case, "with log-probs") / results.time(case, "logsumexp"))
        )
        yield from _line([f"{case.dtype}, {case.vocab_size:,}", case.rows, str(case.batch)], cells)


def _line(labels: Line, cells: Line) -> list[Line]:
    """A line of a table, unless nothing in it was measured."""
    return [[*labels, *cells]] if any(cells) else []
