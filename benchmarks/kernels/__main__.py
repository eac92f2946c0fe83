"""`python -m benchmarks.kernels`: measures, then writes results.json, .md and .png."""

import argparse
import dataclasses
import json
from pathlib import Path

import jax

import jaxspec as js
from benchmarks.kernels import cases
from benchmarks.kernels.cpu import measure_cpu
from benchmarks.kernels.inputs import CAPTURED
from benchmarks.kernels.measure import Record, measure, measure_import, measure_resources
from benchmarks.kernels.plot import plot
from benchmarks.kernels.tables import Results, tables

GPU_PARTS = (*cases.PARTS, "resources")


def run(parts: list[str], batches: tuple[int, ...]) -> list[Record]:
    records = measure_cpu() if "cpu" in parts else []
    if "resources" in parts:
        records.append(measure_import())
        one_a_step = {case.step: case for case in cases.OPERATIONS}.values()
        records += [measure_resources(dataclasses.replace(case, batch=256)) for case in one_a_step]
    chosen = [case for part in parts if part in cases.PARTS for case in cases.PARTS[part](batches)]
    records += measure(cases.distinct(chosen))
    machine = {"device": jax.devices()[0].device_kind, "jax": jax.__version__}
    return [record | machine for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=[*GPU_PARTS, "cpu"],
        help="default: all that this device can run",
    )
    parser.add_argument("--batches", nargs="+", type=int, default=cases.BATCHES)
    parser.add_argument("--output", type=Path, default=CAPTURED.parent, help="a folder")
    parser.add_argument(
        "--load",
        nargs="+",
        type=Path,
        help="report on these results.json files instead of measuring",
    )
    arguments = parser.parse_args()

    if arguments.load:
        records = [record for path in arguments.load for record in json.loads(path.read_text())]
    else:
        backend = js.backend_info()
        parts = arguments.parts or (["cpu"] if jax.default_backend() == "cpu" else [*GPU_PARTS])
        if backend.name != "pallas" and set(parts) & set(GPU_PARTS):
            parser.error(backend.reason)
        if "cpu" in parts and jax.default_backend() != "cpu":
            parser.error("run the cpu part with JAX_PLATFORMS=cpu")
        records = run(parts, tuple(arguments.batches))

    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps(records))
    report = tables(Results(records))
    (arguments.output / "results.md").write_text(report)
    plot(Results(records), arguments.output / "results.png")
    print(report)


if __name__ == "__main__":
    main()
