"""How the scheduler runs where the attention kernel reads its pages. XLA stands in for it here."""

import math

import jax
import numpy as np
import pytest

import jaxspec as js
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling import batch
from jaxspec.scheduling.packed_prefill import LARGE_PASS
from jaxspec.scheduling.paged_caches import PagedCaches
from tests.models.random_weights import random_model, small_config

KEY = jax.random.key(0)
MODEL = random_model(small_config(32, 16, 2, 16, num_kv_heads=1), "float32")
IDS = np.random.default_rng(0).integers(32, size=400).tolist()


@pytest.fixture(autouse=True)
def as_on_kernels(monkeypatch):
    monkeypatch.setattr(PagedCache, "is_on_kernels", lambda *_: True)
    monkeypatch.setattr("jaxspec.scheduling.dispatcher.on_cpu", lambda: True)


def test_packed_prefill_and_a_shrinking_batch_give_what_generate_gives(monkeypatch):
    # A shared prefix that ends inside a page, a whole number of pages, and one token.
    prompts = [IDS[:300], IDS[:150] + IDS[300:], IDS[100:229], IDS[5:6], IDS[200:], IDS[50:]]
    limits, sizes, run = [2, 3, 9, 9, 9, 9], [], batch.run_in_place

    def spy(decoder, state, *limits):
        sizes.append(len(state.keys))
        return run(decoder, state, *limits)

    monkeypatch.setattr(batch, "run_in_place", spy)
    pool = js.Scheduler(KEY, MODEL, max_new_tokens=1, batch_size=16, logprobs=True)
    for prompt, limit in zip(prompts, limits, strict=True):
        pool.add(js.Request(prompt, max_new_tokens=limit))
    wanted = js.generate(KEY, MODEL, prompts, max_new_tokens=limits, logprobs=True)
    for done in pool:
        assert done.tokens == wanted.to_lists()[done.index]
        np.testing.assert_allclose(done.output.logprobs[0], wanted.logprobs[done.index], atol=1e-4)
    assert [*dict.fromkeys(sizes)] == [16, 4]
    assert pool.stats.reused_tokens == 128
    assert pool.stats.prefilled_tokens == sum(map(len, prompts)) - len(prompts) - 128
    assert pool.stats.prefill_passes == 3  # Two for 17 pages, then one for the second prompt.


def test_a_batch_shrinks_by_halves_and_then_by_quarters():
    caches = js.Scheduler(KEY, MODEL, max_new_tokens=1, batch_size=128)._dispatcher.caches
    assert [*map(caches.rows_for, (65, 64, 33, 32, 9, 8, 1))] == [128, 64, 64, 32, 32, 8, 8]


def test_an_idle_device_gets_a_pass_as_soon_as_the_requests_so_far_fill_one(monkeypatch):
    pool, waiting = js.Scheduler(KEY, MODEL, max_new_tokens=1, batch_size=128), []
    monkeypatch.setattr(PagedCaches, "_run_pass", lambda *_: waiting.append(len(queue)))
    queue = pool._dispatcher.waiting
    for first in range(LARGE_PASS // 2 + 1):
        pool.add([*divmod(first, 32), *IDS[:100]])
    pool._dispatcher._lay_out_anew()
    pool._dispatcher._reserve(math.inf, only_begun=False)
    assert waiting == [1]


@pytest.mark.parametrize(
    ("on_kernels", "drafter", "slots"),
    [
        (True, None, [128]),
        (True, js.NgramDrafter(), [8]),
        (True, js.Adaptive(js.NgramDrafter()), [128]),
        (True, js.Adaptive(js.ModelDrafter(MODEL)), range(9, 128)),  # Each slot has its cache.
        (False, None, [8]),
    ],
)
def test_slots_and_pages_follow_the_device(monkeypatch, on_kernels, drafter, slots):
    monkeypatch.setattr(PagedCache, "is_on_kernels", lambda *_: on_kernels)
    monkeypatch.setattr("jaxspec.scheduling.budget.free_bytes", lambda _: 2**24)
    many = js.generate_many(KEY, MODEL, [[1]] * 200, max_new_tokens=1, drafter=drafter)
    dispatcher = many._scheduler._dispatcher
    assert dispatcher.batch.size in slots
    assert hasattr(dispatcher.caches, "pages")
