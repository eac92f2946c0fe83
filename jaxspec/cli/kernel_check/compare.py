"""Holds each kernel to its twin on this machine's GPU, and times both."""

import functools
import timeit
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
from jax.stages import Compiled
from jax.typing import DTypeLike

from jaxspec.cli.kernel_check.cases import Case, Turn, cases
from jaxspec.cli.kernel_check.faults import Run, faults_in_draws, faults_in_values
from jaxspec.cli.kernel_check.rows import FEWEST_TOKENS, Rows
from jaxspec.core.checks import static_int
from jaxspec.ops import backend_info
from jaxspec.ops.backend import KernelUnavailableError

_MOST_ROWS = 1024
_TIMED_CALLS = 20


class Finding(NamedTuple):
    """How one step fared.

    Attributes:
        fault: The first way in which the kernels failed, if any.
        skipped: Why the step has no kernel here, if so.
        seconds: A call's wall time on the kernels, then on the twins.
    """

    step: str
    fault: str | None = None
    skipped: str | None = None
    seconds: tuple[float, float] | None = None


def check_kernels(
    batch_size: int, vocab_size: int, dtype: DTypeLike, *, draws: int = 2**14
) -> Iterator[Finding]:
    """A finding for each step, on logits of this shape.

    Raises:
        KernelUnavailableError: At once, if no kernel can run here.
    """
    batch_size = static_int("batch_size", batch_size, 1, _MOST_ROWS)
    vocab_size = static_int("vocab_size", vocab_size, FEWEST_TOKENS)
    backend_info("pallas", vocab_size=vocab_size)
    return _findings(Rows(batch_size, vocab_size, dtype), draws)


def _findings(rows: Rows, draws: int) -> Iterator[Finding]:
    usual = jax.device_put(Turn(jax.random.key(0), rows.usual_params()))
    programs: list[tuple[Case, list[Future[Compiled]]]] = []
    # Tracing holds Python's lock and compiling does not. All is compiled before anything is timed.
    with ThreadPoolExecutor() as compiler:
        for case in cases(rows):
            step = jax.jit(case.step, static_argnames="backend")
            try:
                pair = [step.lower(usual, *case.arrays, backend=name) for name in ("pallas", "xla")]
            except KernelUnavailableError as error:
                yield Finding(case.name, skipped=error.reason)
            else:
                programs.append((case, [compiler.submit(each.compile) for each in pair]))
    for case, (kernel, twin) in programs:
        try:
            yield _examine(case, kernel.result(), twin.result(), rows, usual, draws)
        except jax.errors.JaxRuntimeError as error:
            yield Finding(case.name, fault=" ".join(str(error).split()))


def _examine(
    case: Case, kernel: Compiled, twin: Compiled, rows: Rows, usual: Turn, draws: int
) -> Finding:
    params = jax.device_put([rows.params(turn) for turn in range(len(rows.settings))])

    def at_each_turn(program: Compiled, seed: int) -> Run:
        key = functools.partial(jax.random.fold_in, jax.random.key(seed))
        return lambda turn: program(Turn(key(turn), params[turn % len(params)]), *case.arrays)

    def seconds(program: Compiled) -> float:
        def calls() -> None:
            for _ in range(_TIMED_CALLS - 1):
                program(usual, *case.arrays)
            jax.block_until_ready(program(usual, *case.arrays))

        return min(timeit.repeat(calls, number=1, repeat=3)) / _TIMED_CALLS

    runs = at_each_turn(kernel, 1), at_each_turn(twin, 2)
    if case.tolerance is None:
        faults = faults_in_draws(*runs, rows, draws)
    else:
        faults = faults_in_values(*runs, rows, case.tolerance)
    return Finding(case.name, fault=next(faults, None), seconds=(seconds(kernel), seconds(twin)))
