"""After `Scheduler.compile`, nothing compiles."""

import threading
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.models.caches.paged_cache import PagedCache
from tests.compilations import compilations
from tests.models.random_weights import random_model, small_config
from tests.models.tiny import DELTA_NET

HYBRID = 10
KEY = jax.random.key(0)
IDS = np.random.default_rng(0).integers(16, size=400).tolist()
SMALL = {"batch_size": 3, "prompt_capacity": 24, "capacity": 6}


def new_model(mlp_width):
    """Each test takes another width, so that it finds no program compiled already."""
    config = small_config(16, 8, 1, mlp_width, num_layers=1)
    if mlp_width == HYBRID:
        config = replace(
            config, num_layers=2, mixers=(DELTA_NET, config.mixer(0)), window=(None, 40)
        )
    return random_model(config, "float32")


def run_everything(pool, model, longest):
    """Requests alone and in crowds, short and long, with shared prefixes, and preempted."""
    for count, length in ((20, longest), (1, 1), (20, 5), (1, longest), (2, longest // 2)):
        for i in range(count):
            pool.add(js.Request(IDS[i : i + length], max_new_tokens=3 + i % 4))
        pool.step()
        pool.add(IDS[:length])
        pool.step()
        pool.set_model(model)
        list(pool)
    assert pool.stats.suspensions


@pytest.mark.parametrize(
    ("width", "on_kernels", "options"),
    [
        (9, True, {"batch_size": 16, "prompt_capacity": 200, "capacity": 6}),
        (
            HYBRID,
            False,
            SMALL | {"prompt_capacity": 300, "prefill_chunk_size": 16, "logprobs": True},
        ),
        (
            11,
            False,
            SMALL | {"paged": False, "num_samples": 2, "processors": [js.Penalties(presence=0.5)]},
        ),
        (12, False, SMALL | {"page_size": 4, "drafter": js.Adaptive(js.NgramDrafter(1))}),
    ],
    ids=["on the kernels", "windows and states in XLA", "without pages", "with a drafter"],
)
def test_nothing_compiles_afterwards(monkeypatch, width, on_kernels, options):
    monkeypatch.setattr(PagedCache, "is_on_kernels", lambda *_: on_kernels)
    monkeypatch.setattr("jaxspec.scheduling.caches._PREFILL_PER_CPU_ROUND", 16)
    monkeypatch.setattr("jaxspec.scheduling.packed_prefill.LARGE_PASS", 48)
    # Some models are committed to their device, which JAX compiles other programs for.
    model = jax.device_put(new_model(width), jax.devices()[0] if width % 2 else None)
    pool = js.Scheduler(KEY, model, max_new_tokens=6, **options)
    before, threads = pool.stats, {}

    def note_thread(event, duration, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            threads.setdefault(fun_name, set()).add(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(note_thread)
    try:
        pool.compile()
    finally:
        jax.monitoring.unregister_event_duration_listener(note_thread)
    assert pool.stats == before
    assert threading.current_thread() not in threads["jit(_run)"] | threads.get("jit(_fill)", set())
    with compilations() as compiled:
        run_everything(pool, model, options["prompt_capacity"])
    assert compiled == []


@pytest.mark.parametrize("paged", [True, False])
def test_running_requests_and_cached_prefixes_are_left_alone(paged):
    model = new_model(13)

    def run(interrupt):
        pool = js.Scheduler(KEY, model, max_new_tokens=6, paged=paged, logprobs=True, **SMALL)
        for i in range(6):
            pool.add(js.Request(IDS[: 12 - i], max_new_tokens=1 + i))
        results = []
        for done in pool:  # A round is in flight.
            if done.index == 1:
                interrupt(pool)
            results.append((done.index, done.tokens, done.output.logprobs.tolist(), pool.stats))
        return results

    assert run(js.Scheduler.compile) == run(len)


@pytest.mark.parametrize("given", ["capacity", "prompt_capacity"])
def test_both_capacities_are_needed(given):
    pool = js.Scheduler(KEY, new_model(13), max_new_tokens=1, **{given: 8})
    with pytest.raises(ValueError, match="needs a Scheduler with prompt_capacity and capacity"):
        pool.compile()
