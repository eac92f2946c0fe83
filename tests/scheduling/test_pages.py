"""The scheduler's pages, on a table model whose logits show any fault in its keys or values."""

import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.decoding.loop import LOOPS_IN_GRAPHS
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.ops.layers.xla.cache import copy_pages
from jaxspec.scheduling.batch import Batch
from jaxspec.scheduling.page_pool import PagePool
from jaxspec.scheduling.paged_caches import PagedCaches
from tests.decoding.cases import Case, outcomes
from tests.scheduling.random_use import SYSTEM, check_accounts, play
from tests.tables import BUSHY, KeyedModel, TableModel, by_row, noisy_copy, random_model

KEY, GREEDY = jax.random.key(0), js.SamplingParams(0.0)
PAGE, PAGE_BYTES = 4, 4 * 2 * 2 * 4
SIZES = {"max_new_tokens": 6, "capacity": 16, "prompt_capacity": 32, "prefill_chunk_size": 3}


MODEL, OTHER = (KeyedModel(random_model(seed).table) for seed in (1, 2))
TWIN = js.ModelDrafter(TableModel(MODEL.table), 2)
DRAFT = js.ModelDrafter(noisy_copy(MODEL, 0.5), 2)


def scheduler(params=GREEDY, model=MODEL, pages=12, **options):
    sizes = {"batch_size": 3, "page_size": PAGE, "cache_bytes": pages * PAGE_BYTES}
    return js.Scheduler(KEY, model, params, **SIZES | sizes | options)


def greedy(prompt, count=6, model=MODEL):
    ((tokens, _),) = outcomes(model, Case(tuple(prompt), count))
    return list(tokens)


def run(pool, *prompts):
    """Checks the prompts' greedy tokens, and returns how many tokens were prefilled for them."""
    before, given = pool.stats.prefilled_tokens, {pool.add(each): each for each in prompts}
    for each in pool:
        assert each.tokens == greedy(given[each.index])
    assert pool.stats.pages_in_use == 0
    return pool.stats.prefilled_tokens - before


def test_a_prefix_is_stored_and_prefilled_once_even_among_requests_that_join_together():
    pool = scheduler()
    prompts = [[*SYSTEM, own, own] for own in range(5)]
    assert run(pool, *prompts) == len(SYSTEM) + len(prompts)
    for prompt in prompts[:3]:
        pool.add(prompt)
    pool.step()
    assert pool.stats.pages_in_use == 2 + 3  # Of 12 tokens each, the first 8 lie in shared pages.


def test_samples_and_later_turns_prefill_only_what_is_new():
    pool = scheduler(num_samples=3)
    assert run(pool, SYSTEM) == len(SYSTEM) - 1
    assert run(pool, SYSTEM + greedy(SYSTEM) + [4, 4, 4]) == 3
    assert run(pool, SYSTEM[:7]) == 0


def test_the_pages_longest_unused_go_first():
    pool, (a, b, c, d) = scheduler(), ([first, *SYSTEM] for first in range(4))  # Four pages each.
    prefilled = [run(pool, each) for each in (a, b, c, a, d, a, c, b)]
    assert prefilled == [10, 10, 10, 0, 10, 0, 2, 10]  # All of `b` has gone, and the end of `c`.


def test_new_weights_drop_the_cached_prefixes():
    pool = scheduler()
    run(pool, SYSTEM)
    pool.set_model(OTHER)
    pool.add(SYSTEM)
    assert next(pool).tokens == greedy(SYSTEM, model=OTHER) != greedy(SYSTEM)


def test_a_request_that_left_nans_in_its_pages_harms_no_other():
    model = KeyedModel(MODEL.table.at[:, 4].set(jnp.nan).at[..., 4].add(-99))
    pool = scheduler(model=model)
    pool.add([1, *[4] * 30])
    assert next(pool).finish_reason == js.FinishReason.INVALID
    pool.add([1, 2, 3])
    assert next(pool).tokens == greedy([1, 2, 3], model=model)


def test_a_draft_models_cache_keeps_up_with_a_prefix_that_the_target_skips():
    pool = scheduler(drafter=TWIN)
    run(pool, SYSTEM)
    pool.add([*SYSTEM, 1, 1])
    assert next(pool).output.stats.acceptance_rate == 1
    assert pool.stats.reused_tokens >= len(SYSTEM)


def test_a_drafter_that_may_read_the_prompts_states_gets_a_full_prefill_for_each_request():
    pool = scheduler(drafter=BUSHY, num_samples=2)
    assert run(pool, SYSTEM, [*SYSTEM, 1]) == 2 * len(SYSTEM) - 1


def test_requests_in_a_row_with_one_prompt_share_its_prefill_but_not_across_new_weights():
    pool = scheduler(drafter=BUSHY, num_samples=2)
    assert run(pool, SYSTEM, SYSTEM, SYSTEM) == len(SYSTEM) - 1
    pool = scheduler(paged=False, cache_bytes=None, page_size=None)
    for _ in range(5):
        pool.add(SYSTEM)
    assert [next(pool).tokens for _ in range(3)] == [greedy(SYSTEM)] * 3
    pool.set_model(OTHER)
    assert [each.tokens for each in pool] == [greedy(SYSTEM, model=OTHER)] * 2


def test_a_request_that_can_never_fit_is_refused_and_one_that_just_fits_runs():
    pool = scheduler(pages=4)
    with pytest.raises(ValueError, match=r"of 4 pages of 4 tokens; got 12 \+ 6, .* of 320"):
        pool.add([*SYSTEM, 1, 1])
    assert pool.stats.waiting == 0
    run(scheduler(), [*SYSTEM, 1])
    pool = scheduler(max_new_tokens=16, prompt_capacity=33)
    prompts = [[*SYSTEM * 3, 1, own, 2] for own in (0, 1)]  # Each takes the whole pool.
    for prompt in prompts:
        pool.add(prompt)
    assert [each.tokens for each in pool] == [greedy(prompt, 16) for prompt in prompts]


@pytest.mark.parametrize("step", ["reserve", "fill", "take_back", "release"])
def test_an_interruption_at_any_step_loses_no_request_and_no_page(monkeypatch, step):
    calls, method = itertools.count(), getattr(PagedCaches, step)

    def interrupted(*arguments):
        if next(calls) == 1:
            raise KeyboardInterrupt
        return method(*arguments)

    monkeypatch.setattr(PagedCaches, step, interrupted)
    pool, done, prompts = scheduler(), [], [[*SYSTEM, own] for own in range(5)]
    for prompt in prompts:
        pool.add(prompt)
    with pytest.raises(KeyboardInterrupt):
        done += pool
    done += pool
    assert [each.tokens for each in done] == [greedy(prompt) for prompt in prompts]
    check_accounts(pool)


def run_ahead(monkeypatch, is_ahead=True):
    """Has schedulers keep two calls in flight, as on an accelerator."""
    monkeypatch.setattr("jaxspec.scheduling.dispatcher.on_cpu", lambda: not is_ahead)


@pytest.mark.parametrize("drafter", [None, DRAFT], ids=["plain", "draft"])
def test_random_use_of_a_tiny_pool_gives_what_slots_give(monkeypatch, drafter):
    options = {"num_samples": 2, "drafter": drafter, "logprobs": True, "params": None}
    suspensions = reused = 0
    for seed in range(6):
        run_ahead(monkeypatch, seed % 2)
        pool = scheduler(**options)
        pool._dispatcher.caches.prefill_per_round = 3 * seed + 1
        requests, done, _ = play(seed, pool, [MODEL])
        plain = scheduler(**options, paged=False, cache_bytes=None, page_size=None)
        for request in requests.values():
            plain.add(request)
        expected = {(each.index, each.sample): each for each in plain}
        for place, each in done.items():
            chex.assert_trees_all_equal(each.output, expected[place].output)
        suspensions += pool.stats.suspensions
        reused += pool.stats.reused_tokens
    assert min(suspensions, reused) > 10


@pytest.mark.parametrize("seed", range(4))
def test_random_updates_give_each_token_from_one_model_or_the_other(monkeypatch, seed):
    run_ahead(monkeypatch, seed % 2)
    requests, done, models = play(seed, scheduler(num_samples=2), [MODEL, OTHER])
    for (index, _), each in done.items():
        assert each.finish_reason == js.FinishReason.LENGTH
        for place, token in enumerate(each.tokens):
            history = requests[index].prompt + each.tokens[:place]
            assert token == models[each.versions[place]].logits_after(history).argmax()


def test_rows_that_outgrow_the_pool_together_are_recomputed_with_the_same_result():
    pool = scheduler(max_new_tokens=16)
    for first in range(3):
        pool.add([first, 1, 2])
    assert [each.tokens for each in pool] == [greedy([first, 1, 2], 16) for first in range(3)]
    assert pool.stats.suspensions > 0


def test_evicting_a_page_forgets_those_after_it_but_frees_none_in_use():
    pool = PagePool(2)
    pool.grow(3)
    first, second, third = pages = pool.take(3)
    pool.publish([1, 2, 3, 4, 5], pages)
    assert pool.index.match([1, 2, 3, 9]) == ([first, second], 3)
    pool.release([first])
    pool.release([second])
    assert sorted(pool.take(2)) == sorted([first, second])
    assert (pool.available, pool.index.match([1, 2]), pool.users[third]) == (0, ([], 0), 1)


def test_pages_hold_the_bits_that_rows_would_and_take_nothing_past_their_table(backend):
    sizes = {"num_layers": 1, "num_kv_heads": 2, "head_dim": 4, "dtype": jnp.bfloat16}
    model = SimpleNamespace(supports_pages=True, init_cache=partial(js.KVCache.empty, **sizes))
    lengths, table = np.int32([3, 7, 3]), np.int32([[4, 1], [2, 0], [3, -1]])
    paged = PagedCache.without_pages(model, PAGE).grown([5]).with_rows(table[None], lengths)
    rows = replace(model.init_cache(3, 8), lengths=jnp.asarray(lengths))
    fresh = jnp.arange(1, 73, dtype=jnp.bfloat16).reshape(3, 3, 2, 4)
    chosen = [js.PendingKV(fresh, -fresh)], jnp.array([[2, 0], [1, 2], [0, 1]]), jnp.full(3, 2)
    paged, rows = paged.commit(*chosen, backend=backend), rows.commit(*chosen, backend="xla")
    layer = by_row(paged.layer(0))
    np.testing.assert_array_equal(layer.keys[:2], rows.keys[0][:2])
    np.testing.assert_array_equal(layer.values[2, :, :4], rows.values[0][2, :, :4])
    assert np.flatnonzero(paged.keys[0][0, 0, :, 0]).tolist() == [3, 4, 15, 19]


def test_a_transformer_on_pages_gives_its_own_logprobs_as_the_pool_grows():
    pytest.importorskip("flax")
    from tests.models.tiny import full_pass, tiny_model

    model, prompts = tiny_model(), [[*SYSTEM, 7], [*SYSTEM, 8, 9], [*SYSTEM * 2]]
    pool = js.Scheduler(KEY, model, max_new_tokens=6, batch_size=1, page_size=4, logprobs=True)
    for prompt in prompts:
        pool.add(prompt)
        each = next(pool)
        tokens = np.resize(prompt + each.tokens, (1, 32))
        places = np.arange(6) + len(prompt) - 1
        expected = jax.nn.log_softmax(full_pass(model, tokens))[0, places, np.array(each.tokens)]
        np.testing.assert_allclose(each.output.raw_logprobs[0, :6], expected, atol=1e-4)
    assert (pool.stats.reused_tokens, pool.stats.pages) == (20, 24)


@pytest.mark.parametrize("given", [{"cache_bytes": 4096}, {"page_size": 4}, {"paged": True}])
def test_a_model_that_cannot_run_on_pages_refuses_their_settings(given):
    js.Scheduler(KEY, random_model(0), max_new_tokens=6).add(SYSTEM)
    with pytest.raises(ValueError, match=f"{next(iter(given))} needs a model that runs on pages"):
        js.Scheduler(KEY, random_model(0), max_new_tokens=6, **given)


@pytest.mark.filterwarnings("error:Some donated buffers")
def test_requests_that_start_in_one_call_keep_their_own_settings_and_drafter_states():
    requests = [
        js.Request([n % 5, 1], js.SamplingParams(n / 4, top_k=[n]), stop=js.Stop(eos=[n % 5] * n))
        for n in range(12)
    ]

    def tokens(**options):
        pool = scheduler(pages=40, num_samples=2, drafter=DRAFT, **options)
        for request in requests:
            pool.add(request)
        return {(each.index, each.sample): each.tokens for each in pool}

    assert tokens(batch_size=16) == tokens(batch_size=1)


def test_an_accelerator_has_its_next_call_while_the_host_reads_one(monkeypatch):
    run_ahead(monkeypatch)
    monkeypatch.setattr("jaxspec.decoding.loop._tests_are_costly", lambda _: True)
    in_flight, collect = [], Batch.collect
    monkeypatch.setattr(Batch, "collect", lambda x: in_flight.append(len(x.calls)) or collect(x))
    pool, limits = scheduler(pages=80, batch_size=12), [5, 6, 7, 9, 10, 15, 16]
    for limit in limits:
        pool.add(js.Request([1], max_new_tokens=limit))
    yielded = [(each.tokens, pool.stats.running) for each in pool]
    assert [tokens for tokens, _ in yielded] == [greedy([1], limit) for limit in limits]
    # Calls end after rounds 5, 8, 11, 14 and 16: once a row has finished, each runs three at most.
    assert [running for _, running in yielded] == [6, 4, 4, 2, 2, 0, 0]
    assert in_flight == [2] * 5


def test_a_call_queued_behind_a_rows_end_runs_only_one_stride(monkeypatch):
    run_ahead(monkeypatch)
    pool = scheduler(pages=80)
    for limit in (2, 16):
        pool.add(js.Request([1], max_new_tokens=limit))
    next(pool)
    assert pool.step() == []
    assert pool.peek(1)[0].tokens == greedy([1], 3)


WITHOUT_PAGES = {"paged": False, "cache_bytes": None, "page_size": None}
LONG = [4, *SYSTEM * 3]


def with_one_row_running(pages=80, **options):
    """It prefills 6 tokens a round."""
    pool = scheduler(pages=pages, **{"max_new_tokens": 16} | options)
    pool._dispatcher.caches.prefill_per_round = 6
    pool.add([3])
    pool.step()
    return pool


def progress(pool):
    """The tokens that a step prefills, and the rounds that it gives the first request."""
    before, job = pool.stats.prefilled_tokens, pool._dispatcher.unfinished[0, 0]
    drawn = len(job.drawn)
    pool.step()
    return pool.stats.prefilled_tokens - before, len(job.drawn) > drawn


def test_by_default_a_long_prompt_stalls_no_row_even_if_the_batch_must_grow_for_it():
    pool = js.Scheduler(KEY, MODEL, GREEDY, max_new_tokens=8, batch_size=2)
    chunk = 512 if jax.default_backend() == "cpu" else 8192
    prompt = np.resize(SYSTEM, 3 * chunk + 464).tolist()
    pool.add([3])
    pool.step()
    pool.add(prompt)
    # The running row is preempted, and its one token is still in its page.
    assert [progress(pool) for _ in range(5)] == [(n, True) for n in (*[chunk] * 3, 463, 0)]
    assert [each.tokens for each in pool] == [greedy([3], 8), greedy(prompt, 8)]


@pytest.mark.parametrize("options", [{}, WITHOUT_PAGES], ids=["pages", "slots"])
def test_rows_get_a_round_after_each_chunk_and_a_draft_model_keeps_up(options):
    pool = with_one_row_running(drafter=TWIN, **options)
    pool.add(LONG)
    assert [progress(pool) for _ in range(4)] == [(6, True)] * 4
    assert (pool.stats.running, pool.peek(1)[0].tokens) == (2, [])
    first, second = pool
    assert [first.tokens, second.tokens] == [greedy([3], 16), greedy(LONG, 16)]
    assert second.output.stats.acceptance_rate == 1


def test_a_prefill_that_is_cancelled_ends_and_leaves_no_blank_page_for_others():
    pool, twin = with_one_row_running(), [*LONG, 1]
    pool.add(LONG[:20])
    pool.add(twin)  # It counts on the pages of the other.
    assert progress(pool) == (6, True)
    assert pool.cancel(1)
    check_accounts(pool)
    assert [each.tokens for each in pool] == [greedy([3], 16), greedy(twin, 16)]
    assert pool.stats.prefilled_tokens == 6 + len(LONG)


@pytest.mark.parametrize("finish_running", [False, True])
def test_a_prefill_starts_again_with_new_weights(finish_running):
    pool = with_one_row_running()
    pool.add(LONG)
    assert progress(pool) == (6, True)
    pool.set_model(OTHER, finish_running=finish_running)
    first, second = pool
    assert first.versions.count(0) == (16 if finish_running else 2)
    assert (second.tokens, second.versions) == (greedy(LONG, 16, OTHER), [1] * 16)


def test_a_prefill_gives_way_to_a_row_that_needs_its_pages():
    pool = with_one_row_running(pages=12)
    pool._dispatcher.caches.prefill_per_round = 3
    pool.add([2])
    pool.step()
    pool.add(js.Request(LONG, max_new_tokens=1))
    assert all(progress(pool)[1] for _ in range(14))
    assert pool.stats.suspensions == 0
    assert [each.tokens for each in pool] == [greedy([2], 16), greedy(LONG, 1)]
    assert pool.stats.prefilled_tokens > len(LONG)


def test_copying_pages_leaves_the_rest_of_the_pool_where_it_is():
    pool, pages = jnp.zeros((1, 2, 1000 * PAGE, 8)), np.arange(3)
    copy = jax.jit(copy_pages, static_argnums=3, donate_argnums=0).lower(pool, pages, pages, PAGE)
    assert copy.compile().memory_analysis().temp_size_in_bytes < pool.nbytes / 10


def test_this_xla_knows_the_option_that_lets_a_gpu_run_ahead():
    assert jax.jit(jnp.negative, compiler_options=LOOPS_IN_GRAPHS)(1) == -1


def default_pool(monkeypatch, stats):
    device = SimpleNamespace(id=0, process_index=0, memory_stats=lambda: stats)
    with monkeypatch.context() as patch:
        patch.setattr("jaxspec.scheduling.scheduler.devices_of", lambda model: [device])
        return scheduler(cache_bytes=None)


def test_the_default_pool_takes_half_of_the_free_memory(monkeypatch):
    stats = {"bytes_limit": 30 * PAGE_BYTES, "bytes_in_use": 6 * PAGE_BYTES}
    run(pool := default_pool(monkeypatch, stats), SYSTEM)
    assert pool.stats.pages == 12


def test_an_allocator_without_a_limit_does_not_count_as_full(monkeypatch):
    stats = {"bytes_limit": 0, "bytes_in_use": 6 * PAGE_BYTES}
    run(pool := default_pool(monkeypatch, stats), SYSTEM)
    run(unknown := default_pool(monkeypatch, None), SYSTEM)
    assert pool.stats.pages == unknown.stats.pages > 0


@pytest.mark.sharding
def test_the_pool_is_sized_by_the_models_device_and_made_there(monkeypatch):
    devices, grown_on = jax.devices(), set()

    def memory_stats(device):
        return {"bytes_limit": 24 * PAGE_BYTES, "bytes_in_use": 24 * PAGE_BYTES * (not device.id)}

    def grown(cache, size, grow=PagedCache.grown):
        grown_on.update((cache := grow(cache, size)).keys[0].devices())
        return cache

    monkeypatch.setattr(type(devices[0]), "memory_stats", memory_stats)
    monkeypatch.setattr(PagedCache, "grown", grown)
    pool = scheduler(model=jax.device_put(MODEL, devices[1]), cache_bytes=None)
    run(pool, SYSTEM)
    assert (pool.stats.pages, grown_on) == (12, {devices[1]})
    pool.set_model(jax.device_put(MODEL, devices[2]))
    run(pool, SYSTEM)
    assert grown_on == {*devices[1:3]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_bytes": 63}, "cache_bytes must hold at least one page, 64; got 63"),
        ({"cache_bytes": 1e9}, "cache_bytes must be a Python integer"),
        ({"page_size": 0}, "page_size must be from 1"),
        ({"paged": False}, "cache_bytes needs paged=True"),
        ({"paged": False, "cache_bytes": None}, "page_size needs paged=True"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scheduler(**options)
