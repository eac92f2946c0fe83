"""Plots time against batch size for the headline operations."""

from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.kernels.cases import OPERATIONS
from benchmarks.kernels.tables import Results

_LINES = (
    ("plain XLA", "XLA", "real", {"color": "tab:gray"}),
    ("FlashInfer", "FlashInfer", "real", {"color": "tab:orange"}),
    ("jaxspec, flat rows", "jaxspec", "flat", {"color": "tab:blue", "linestyle": "--"}),
    ("jaxspec", "jaxspec", "real", {"color": "tab:blue", "linewidth": 2.5}),
    ("one read of the logits", "read", "real", {"color": "black", "linestyle": ":"}),
)


def plot(results: Results, path: Path) -> None:
    batches = results.batches()
    if not batches:
        return
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = figure.subplots(1, 4, sharey=True, squeeze=False)[0]
    for axes, case in zip(panels, OPERATIONS, strict=False):
        for label, family, rows, style in _LINES:
            times = [results.time(replace(case, batch=b, rows=rows), family) for b in batches]
            axes.loglog(batches, times, marker=".", label=label, **style)
        axes.set(title=case.name, xlabel="batch")
        axes.set_xticks(batches, list(map(str, batches)))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("kernel time, µs (lower is better)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)
