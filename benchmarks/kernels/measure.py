"""Compiles and times every contender of every case."""

import dataclasses
import functools
import importlib
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxspec as js
from benchmarks.kernels import steps
from benchmarks.kernels.cases import Case
from benchmarks.kernels.checks import check, prepare_oracle
from benchmarks.kernels.inputs import Inputs, abstract_inputs, make_inputs, make_params
from benchmarks.kernels.peers import peer_routes
from benchmarks.kernels.timing import kernel_times, wall_time

Record = dict[str, Any]
_LAPS = 8


def measure(cases: list[Case]) -> list[Record]:
    """One record a case and contender. Wall times come first, since CUPTI slows launches."""
    with ThreadPoolExecutor(1) as background:
        background.submit(prepare_oracle, cases)
        programs = _compile(cases)
    runs = [(case, *contender) for case in cases for contender in _contenders(case)]
    records = []
    for case, family, route, step in runs:
        inputs, program = make_inputs(case), programs[_signature(case, step)]
        call = functools.partial(program, inputs, make_params(case))
        record = dataclasses.asdict(case) | {"family": family, "route": route}
        records.append(record | {"wall": wall_time(call) / (_LAPS * len(inputs))})
        if family == "jaxspec":
            check(case, inputs, call())

    for record, (case, _, _, step) in zip(list(records), runs, strict=True):
        inputs, program = make_inputs(case), programs[_signature(case, step)]
        call = functools.partial(program, inputs, make_params(case))
        record |= _kernel_record(
            lambda call=call: jax.block_until_ready(call()), _LAPS * len(inputs)
        )
        if record["family"] == "jaxspec" and case.rivals:
            for (family, route), run in peer_routes(case, inputs).items():
                rival = dataclasses.asdict(case) | {"family": family, "route": route}
                records.append(rival | _kernel_record(run, len(inputs)))
    return records


def measure_import() -> Record:
    """The time to load Mosaic GPU, which a process's first kernel adds to its own."""
    start = time.perf_counter()
    importlib.import_module("jaxspec.ops.logits.pallas")
    case = Case("import", step="importing Mosaic GPU", batch=256)
    return dataclasses.asdict(case) | {"compile_seconds": time.perf_counter() - start, "scratch": 0}


def measure_resources(case: Case) -> Record:
    """The time to trace, lower and compile one call, and its scratch memory."""
    (call, *_), params = abstract_inputs(case)
    start = time.perf_counter()
    program = jax.jit(steps.JAXSPEC[case.step]).lower(call, params).compile()
    seconds = time.perf_counter() - start
    memory: Any = program.memory_analysis()
    scratch = memory.temp_size_in_bytes / memory.argument_size_in_bytes
    return dataclasses.asdict(case) | {"compile_seconds": seconds, "scratch": scratch}


def _contenders(case: Case) -> list[tuple[str, str, steps.Step]]:
    ours = steps.TWINS if case.backend == "xla" else steps.JAXSPEC
    families = {"jaxspec": {"": ours[case.step]}}
    if case.rivals:
        families |= {"XLA": steps.recipes(case), "read": steps.reads(case)}
    return [(family, *route) for family, routes in families.items() for route in routes.items()]


def _signature(case: Case, step: steps.Step) -> Hashable:
    """Parameters are traced, so cases that differ only in them or in their rows share a program."""
    return step, case.batch, case.vocab_size, case.dtype


def _compile(cases: list[Case]) -> dict[Hashable, jax.stages.Compiled]:
    programs: dict[Hashable, Future[jax.stages.Compiled]] = {}
    with ThreadPoolExecutor() as pool:
        for case in cases:
            for _, _, step in _contenders(case):
                if _signature(case, step) not in programs:
                    calls = jax.jit(functools.partial(_in_sequence, jax.jit(step)))
                    lowered = calls.lower(*abstract_inputs(case))
                    programs[_signature(case, step)] = pool.submit(lowered.compile)
    return {signature: program.result() for signature, program in programs.items()}


def _in_sequence(
    step: steps.Step, inputs: list[Inputs], params: js.SamplingParams
) -> list[js.PyTree]:
    """Makes every call, one after the other, `_LAPS` times; so dispatch costs next to nothing."""

    def lap(_: int, previous: list[js.PyTree]) -> list[js.PyTree]:
        results = []
        for call in inputs:
            call, _ = lax.optimization_barrier((call, (results or previous)[-1]))
            results.append(step(call, params))
        return results

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, inputs[0], params))
    return lax.fori_loop(0, _LAPS, lap, [blank] * len(inputs))


def _kernel_record(run: Callable[[], object], calls: int) -> Record:
    kernels = {name: total / calls for name, total in kernel_times(run).items()}
    return {"time": sum(kernels.values()), "kernels": kernels}
