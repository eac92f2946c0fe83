"""Compares each kernel's results with XLA's on this machine's GPU, and times both."""

import functools
import itertools
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled
from jax.typing import DTypeLike
from scipy import stats

from jaxspec.cli.kernel_check.cases import (
    FEWEST_TOKENS,
    CallArguments,
    CheckedLogits,
    KernelCase,
    cases,
)
from jaxspec.core.checks import static_int
from jaxspec.core.types import PyTree
from jaxspec.core.verifier import LOGPROB_FIELDS, Verdict
from jaxspec.ops import Sample, backend_info
from jaxspec.ops.backend import KernelUnavailableError

_MOST_ROWS = 1024
_TIMED_CALLS = 20
_FALSE_ALARM = 1e-7  # The p-value that fails one of about a hundred comparisons.
_LOGPROB_TOLERANCE = 1e-4

Run = Callable[[int], PyTree]  # A step's results at its n-th call.


class Finding(NamedTuple):
    """The result of checking one step.

    Attributes:
        fault: The first way in which the kernels failed, if any.
        skipped: Why the step has no kernel here, if so.
        seconds: A call's wall time on the kernels, then on XLA.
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
    return _findings(CheckedLogits(batch_size, vocab_size, dtype), draws)


def _findings(rows: CheckedLogits, draws: int) -> Iterator[Finding]:
    usual = jax.device_put(CallArguments(jax.random.key(0), rows.usual_params()))
    programs: list[tuple[KernelCase, list[Future[Compiled]]]] = []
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
    for case, (kernel, xla) in programs:
        try:
            yield _examine(case, kernel.result(), xla.result(), rows, usual, draws)
        except jax.errors.JaxRuntimeError as error:
            yield Finding(case.name, fault=" ".join(str(error).split()))


def _examine(
    case: KernelCase,
    kernel: Compiled,
    xla: Compiled,
    rows: CheckedLogits,
    usual: CallArguments,
    draws: int,
) -> Finding:
    params = jax.device_put([rows.params(call) for call in range(len(rows.settings))])

    def as_run(program: Compiled, seed: int) -> Run:
        key = functools.partial(jax.random.fold_in, jax.random.key(seed))
        return lambda call: program(
            CallArguments(key(call), params[call % len(params)]), *case.arrays
        )

    def seconds(program: Compiled) -> float:
        def timed_calls() -> None:
            for _ in range(_TIMED_CALLS - 1):
                program(usual, *case.arrays)
            jax.block_until_ready(program(usual, *case.arrays))

        return min(timeit.repeat(timed_calls, number=1, repeat=3)) / _TIMED_CALLS

    runs = as_run(kernel, 1), as_run(xla, 2)
    if case.tolerance is None:
        faults = faults_in_draws(*runs, rows, draws)
    else:
        faults = faults_in_values(*runs, rows, case.tolerance)
    faults = itertools.chain(faults, _faults_in_bits(case, kernel, usual))
    return Finding(case.name, fault=next(faults, None), seconds=(seconds(kernel), seconds(xla)))


def _faults_in_bits(case: KernelCase, kernel: Compiled, usual: CallArguments) -> Iterator[str]:
    if case.by_row:
        alone = jax.jit(functools.partial(case.step, backend="pallas"))(usual, *case.last_row())
        pairs = zip(*map(jax.tree.leaves, (kernel(usual, *case.arrays), alone)), strict=True)
        if not all(np.array_equal(batch[-1:], row) for batch, row in pairs):
            yield "a row has other bits alone than in its batch"


def faults_in_values(kernel: Run, xla: Run, rows: CheckedLogits, tolerance: float) -> Iterator[str]:
    """Compares a step that draws nothing. Each row is tried under each setting."""
    for call in range(len(rows.settings)):
        yield from _differences(kernel(call), xla(call), tolerance)


def faults_in_draws(kernel: Run, xla: Run, rows: CheckedLogits, draws: int) -> Iterator[str]:
    """Compares about `draws` of a step's `Sample`s or `Verdict`s on each backend."""
    calls = np.arange(-(-draws // len(rows.logits)))
    found, wanted = (_stacked([run(call) for call in calls.tolist()]) for run in (kernel, xla))
    if any(_differences(kernel(0), jax.tree.map(lambda leaf: leaf[0], found), 0)):
        yield "one key gave two different results"
    if not found.ok.all():
        yield "a valid row was flagged"
    tokens, kinds = found.tokens, rows.kinds(calls)
    if tokens.min() < -1 or tokens.max() >= rows.logits.shape[-1]:
        yield "an id was out of range"
        return

    (depths, logits), (xla_depths, xla_logits) = (
        _last_draws(found, rows),
        _last_draws(wanted, rows),
    )
    for kind, setting in enumerate(rows.settings):
        own = kinds == kind
        if logits[own].min() < setting.floor:
            yield f"{setting.name}: a dropped token was drawn"
        if _distributions_differ(logits[own], xla_logits[own]):
            yield f"{setting.name}: the tokens have another distribution"
        if _distributions_differ(depths[own], xla_depths[own]):
            yield f"{setting.name}: the numbers of accepted drafts have another distribution"
    if found.logprobs is not None:
        temperatures = np.array([each.temperature or 1 for each in rows.settings])[kinds]
        sides = (
            _normalisers(found, logits, temperatures),
            _normalisers(wanted, xla_logits, temperatures),
        )
        yield from _differences(*sides, _LOGPROB_TOLERANCE)


def _differences(found: PyTree, wanted: PyTree, tolerance: float) -> Iterator[str]:
    pairs = zip(jax.tree.leaves_with_path(found), jax.tree.leaves(wanted), strict=True)
    for (path, ours), theirs in pairs:
        allowed = tolerance if jnp.issubdtype(ours.dtype, jnp.floating) else 0
        ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
        wrong = ~np.isclose(ours, theirs, rtol=0, atol=allowed)
        if wrong.any():
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "the result"
            yield f"{name} has {ours[wrong][0]:.7g} where XLA has {theirs[wrong][0]:.7g}"


def _stacked(results: list[Sample | Verdict]) -> Sample | Verdict:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *jax.device_get(results))


def _last_draws(results: Sample | Verdict, rows: CheckedLogits) -> tuple[np.ndarray, np.ndarray]:
    """`[calls, B]`: how many drafts came before each row's last token, and that token's logit."""
    if isinstance(results, Sample):
        tokens, depths = results.tokens, np.zeros_like(results.tokens)
        nodes = depths
    else:
        depths = np.asarray(results.num_accepted)
        tokens, nodes = (
            np.take_along_axis(np.asarray(each), depths[..., None], axis=-1)[..., 0]
            for each in (results.tokens, results.path)
        )
    return depths, rows.logits[np.arange(len(rows.logits)), nodes, tokens].astype(np.float64)


def _normalisers(results: Sample | Verdict, logits: np.ndarray, temperatures: np.ndarray) -> PyTree:
    """Each log-prob less its token's logit, which does not depend on which token was drawn."""
    scores = logits / temperatures, logits / temperatures, logits
    rest = {
        f"the normaliser of {name}": getattr(results, name) - score
        for name, score in zip(LOGPROB_FIELDS, scores, strict=True)
    }
    return rest | {"kept": getattr(results, "kept", None)}


def _distributions_differ(ours: np.ndarray, theirs: np.ndarray) -> bool:
    test = stats.ks_2samp(ours, theirs, method="asymp")
    return bool(test.pvalue < _FALSE_ALARM)  # pyright: ignore[reportAttributeAccessIssue]
