"""Ctrl-C at any instruction loses no completion, and a long queue slows no call."""

import contextlib
import dis
import sys
from pathlib import Path

import pytest

import jaxspec as js
from jaxspec import scheduling
from jaxspec.scheduling import dispatcher
from tests.decoding.three_prompts import KEY, MODEL, OPTIONS, PROMPTS, by_index, many

FOLDER = str(Path(scheduling.__file__).parent)
FILES = "scheduler.py", "ledger.py", "dispatcher.py", "many.py"
# To interrupt a return is to interrupt the caller. The others are Python's own exception handling.
SPARED = "RETURN_VALUE", "PUSH_EXC_INFO", "COPY", "POP_EXCEPT", "RERAISE"
LONG = js.Request([1])
REQUESTS = [js.Request(PROMPTS[n % 3], max_new_tokens=1 + n % 3) for n in range(7)]


@contextlib.contextmanager
def tracing(visit, files=""):
    """Calls `visit` with the frame before each instruction in these files of the scheduler."""

    def trace(frame, event, _):
        name = frame.f_code.co_filename
        if not (name.startswith(FOLDER) and name.endswith(files)):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode":
            visit(frame)
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this when tracing begins.
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(before)


def under_interrupts(call):
    """Repeats `call` until it is not interrupted. Each instruction interrupts when first met."""
    seen = set()

    def interrupt(frame):
        code = frame.f_code
        is_spared = dis.opname[code.co_code[frame.f_lasti]] in SPARED
        if (code, frame.f_lasti) not in seen and not is_spared:
            seen.add((code, frame.f_lasti))
            raise KeyboardInterrupt

    while True:
        with contextlib.suppress(KeyboardInterrupt), tracing(interrupt, FILES):
            call()
            break
    assert len(seen) > 100


def scheduler(requests=REQUESTS, **options):
    pool = js.Scheduler(KEY, MODEL, max_new_tokens=16, batch_size=3, **OPTIONS | options)
    for request in requests:
        pool.add(request)
    return pool


def results(completions):
    return [(each.index, each.sample, each.tokens) for each in by_index(completions)]


@pytest.mark.parametrize(
    "start",
    [scheduler, lambda: many(iter(REQUESTS), lazy=True)],
    ids=["Scheduler", "generate_many"],
)
def test_iteration_yields_each_completion_once(start):
    expected, completions, done = results(start()), start(), []
    under_interrupts(lambda: done.extend(completions))
    assert results(done) == expected


def test_steps_return_each_completion_once():
    expected, pool, done = results(scheduler()), scheduler(), []

    def run():
        while pool:
            done.extend(pool.step())

    under_interrupts(run)
    assert results(done) == expected


def test_a_request_is_added_whole_or_not_at_all_and_other_calls_lose_none():
    options, requests = {"num_samples": 2, "on_invalid": "flag"}, [REQUESTS[2], LONG, []]
    pool = scheduler([], **options)
    for index, request in enumerate(requests):
        under_interrupts(lambda index=index, each=request: len(pool) > 2 * index or pool.add(each))
    done = pool.step()
    under_interrupts(lambda: pool.set_model(MODEL))
    under_interrupts(lambda: pool.cancel(1))
    expected = [each for each in results(scheduler(requests, **options)) if each[0] != 1]
    assert results([*done, *pool]) == expected


@pytest.mark.parametrize("most_kinds", [8, 1])
def test_no_call_does_more_work_when_more_requests_wait(monkeypatch, most_kinds):
    monkeypatch.setattr(dispatcher, "_MOST_KINDS", most_kinds)
    other = js.Request([1], max_new_tokens=1, processors=[])

    def instructions(waiting):
        pool, frames = scheduler([*REQUESTS[:2], LONG, LONG, *[other] * (most_kinds == 1)]), []
        for _ in range(waiting):
            pool.add(REQUESTS[2])
        pool.step()
        with tracing(lambda frame: frames.append(None)):
            assert pool.cancel(15)
            pool.set_model(MODEL)
            assert pool.cancel(2)
            pool.step()
            next(pool)
            pool.add([1])
        return len(frames)

    instructions(20)  # Compiles.
    assert instructions(500) == instructions(20) > 0
