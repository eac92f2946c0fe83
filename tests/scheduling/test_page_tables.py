"""Pages for models with windows and recurrent layers, against a pass over the whole sequence."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec.checkpoints.architectures import ARCHITECTURES
from jaxspec.checkpoints.hf_config import from_transformers
from jaxspec.checkpoints.settings import ConfigReader
from jaxspec.models.caches.kv_cache import cache_parts
from jaxspec.models.caches.layer_caches import empty_cache
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling.budget import Budget
from tests.checkpoints.families import VARIANTS, settings
from tests.models.tiny import DELTA_NET, SIZES, full_pass, tiny_model
from tests.scheduling.random_use import SYSTEM, check_accounts, play

KEY, PAGE = jax.random.key(0), 4
SMALL, WIDE = (js.AttentionConfig(num_kv_heads=n, head_dim=8 // n) for n in (2, 1))
SHARING = js.AttentionConfig(num_kv_heads=2, head_dim=4, keys_from=0)
CACHES = {
    "plain": {"num_layers": 1},
    "only windows": {"window": (11, 4), "sinks": 2},
    "windows": {"window": (5, None), "sink_logits": True},
    "two shapes": {"mixers": (SMALL, WIDE), "window": (5, None)},
    "shared keys": {"mixers": (SMALL, WIDE, SHARING), "window": (5, None, 5), "num_layers": 3},
    "recurrent": {"mixers": (DELTA_NET, SMALL)},
}
DRAFTERS = {"only windows": js.NgramDrafter(2)}


def model_of(kind, seed=0):
    return tiny_model(seed, vocab_size=5, context_length=64, **CACHES[kind])


def scheduler(kind, requests=1.3, **options):
    """Its pool has room for so many of the longest requests."""
    sizes = {
        "max_new_tokens": 6,
        "capacity": 16,
        "prompt_capacity": 32,
        "batch_size": 2,
        "num_samples": 2,
    }
    sizes |= {"page_size": PAGE, "prefill_chunk_size": 14, "drafter": DRAFTERS.get(kind)}
    start = functools.partial(js.Scheduler, KEY, model_of(kind), logprobs=True, **sizes | options)
    return start(cache_bytes=int(requests * start()._dispatcher.caches._budget.bytes_for(12)))


def check_logprobs(models, prompt, done):
    """Each token's is that of the weights that drew it."""
    tokens = np.resize(prompt + done.tokens, (1, 64))
    passes = {each: np.asarray(full_pass(models[each], tokens)) for each in {*done.versions}}
    for place, (token, version) in enumerate(zip(done.tokens, done.versions, strict=True)):
        logits = passes[version][0, len(prompt) - 1 + place]
        wanted = logits[token] - np.logaddexp.reduce(logits)
        assert done.output.raw_logprobs[0, place] == pytest.approx(wanted, abs=2e-4)


def run(pool, *prompts):
    """Checks the prompts' completions. Returns the last, and the tokens prefilled for them."""
    before, given = pool.stats.prefilled_tokens, {pool.add(each): each for each in prompts}
    for done in pool:
        check_logprobs([pool._dispatcher.decoder.model], given[done.index], done)
    check_accounts(pool)
    return done, pool.stats.prefilled_tokens - before


def structure(config):
    """All that sets one model's cache apart from another's, but for its sizes."""
    cache, states = cache_parts(jax.eval_shape(lambda: empty_cache(config, 1, 1, "float32")))
    return {
        "windowed or not": {window is not None for window in cache.windows},
        "shapes": len({keys.shape for keys in cache.keys}),
        "shares keys": len(cache.keys) + len(states or ()) < config.num_layers,
        "has states": states is not None,
    }


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_the_next_test_runs_each_familys_kind_of_cache(family):
    covered = [structure(js.TransformerConfig(**SIZES | each)) for each in CACHES.values()]
    for variant in ({}, VARIANTS.get(family, {})):
        given = settings(family, model_type=family, **variant)
        assert structure(from_transformers(ConfigReader(given, []), {}).config) in covered


@pytest.mark.parametrize(
    ("kind", "packed"), [*((kind, False) for kind in CACHES), ("shared keys", True)]
)
def test_random_adds_cancels_and_new_weights_on_a_tiny_pool(kind, packed, monkeypatch):
    if packed:  # XLA stands in for the kernel.
        monkeypatch.setattr(PagedCache, "is_on_kernels", lambda *_: True)
        monkeypatch.setattr("jaxspec.scheduling.paged_caches.PAGE_SIZE", PAGE)
        monkeypatch.setattr("jaxspec.scheduling.packed_prefill.SMALL_PASS", 2)
        for module in ("packed_prefill", "paged_caches"):
            monkeypatch.setattr(f"jaxspec.scheduling.{module}.LARGE_PASS", 5)
    monkeypatch.setattr("jaxspec.scheduling.caches._PREFILL_PER_CPU_ROUND", 1)
    suspensions = reused = 0
    for seed in range(2):  # The second keeps two calls in flight, as on an accelerator.
        monkeypatch.setattr("jaxspec.scheduling.dispatcher.on_cpu", lambda seed=seed: not seed)
        pool = scheduler(kind, **{"prefill_chunk_size": None} if packed else {})
        assert pool._dispatcher.caches._packs == packed
        requests, done, versions = play(seed, pool, [model_of(kind), model_of(kind, 1)])
        for (index, _), each in done.items():
            check_logprobs(versions, requests[index].prompt, each)
        suspensions += pool.stats.suspensions
        reused += pool.stats.reused_tokens
    assert min(suspensions, reused) > 0


@pytest.mark.parametrize("kind", ["windows", "recurrent"])
def test_a_prefill_between_rounds_has_the_same_bits_and_a_cancelled_one_leaves_nothing(kind):
    def outputs(per_round):
        pool, prompt = scheduler(kind, requests=8, num_samples=1), [*SYSTEM * 3, 1]
        pool._dispatcher.caches.prefill_per_round = per_round
        pool.add([4])
        pool.step()
        pool.add(prompt)
        pool.step()
        prefilled = pool.stats.prefilled_tokens
        pool.cancel(1)
        pool.add(prompt)
        return prefilled, [each.output for each in pool]

    (some, chunked), (all_of_it, whole) = outputs(14), outputs(100)
    assert (some, all_of_it) == (14, 30)
    chex.assert_trees_all_equal(chunked, whole)


@pytest.mark.parametrize("kind", ["windows", "recurrent"])
def test_a_system_prompt_a_groups_prompt_and_earlier_turns_are_prefilled_once(kind):
    pool, system = scheduler(kind, requests=8), [*SYSTEM, 0, 0]
    prompts = [[*system, own, *SYSTEM] for own in range(4)]
    done, prefilled = run(pool, *prompts)
    assert prefilled == len(system) + 4 * len(SYSTEM)
    assert run(pool, [*system, 4, 4, 4])[1] == 2
    assert run(pool, [*prompts[3], *done.tokens, 4, 4, 4])[1] == 3
    assert run(pool, prompts[3])[1] == 0


@pytest.mark.parametrize("kind", ["windows", "recurrent"])
def test_a_prefix_that_only_later_proves_shared_gets_a_checkpoint_then(kind):
    pool, system = scheduler(kind, requests=8), [*SYSTEM, 0, 0]
    assert [run(pool, [*system, own, *SYSTEM])[1] for own in range(3)] == [22, 22, 10]


def test_a_row_that_ends_invalid_leaves_no_state_for_others():
    def nothing_third(logits, history):
        return jnp.where(history.lengths[:, None] == 2, -jnp.inf, logits)

    pool = scheduler("recurrent", requests=8, processors=[nothing_third], num_samples=1)
    done, _ = run(pool, SYSTEM)
    assert (done.finish_reason, len(done.tokens)) == (js.FinishReason.INVALID, 2)
    run(pool, [*SYSTEM, *done.tokens])


def test_a_windowed_layer_holds_only_the_pages_that_its_window_covers():
    pool = scheduler("windows", max_new_tokens=16)
    pool.add(js.Request([*SYSTEM * 3, 1], num_samples=1))
    for length in range(30, 45):
        pool.step()
        # Pages for one more token. Of those before it, a window of 5 spans two.
        assert pool.stats.pages_in_use == length // PAGE + 1 + 3


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("cache_bytes", [6000, 20_000, 10**6])
def test_pages_and_states_stay_within_the_budget_and_any_one_request_fits(kind, cache_bytes):
    decoder = js.Scheduler(KEY, model_of(kind), max_new_tokens=1)._dispatcher.decoder
    budget = Budget(decoder, PagedCache.without_pages(decoder.model, PAGE), 8, cache_bytes)
    assert (budget.state_bytes > 0) == (kind == "recurrent")
    for width in range(1, min(budget.widest, 200) + 1):
        pages, states = budget.sizes(width)
        used = np.dot(pages, budget.page_bytes) + states * budget.state_bytes
        assert used > cache_bytes - sum(budget.page_bytes) - budget.state_bytes
        assert used <= cache_bytes
        assert np.all(np.greater_equal(pages, budget._pages_for(width)))


def test_the_oldest_states_go_when_the_budget_is_full():
    pool = scheduler("recurrent")
    for first in range(5):
        run(pool, [first, 1, 2])
    account = pool._dispatcher.caches.pages
    assert len(account._states) == account.sizes.states == 4
    assert run(pool, [0, 1, 2])[1] == 2


def test_longer_requests_shift_the_budget():
    pool, sizes = scheduler("windows", requests=1, prompt_capacity=None), []
    for prompt in (SYSTEM, SYSTEM * 3):
        run(pool, prompt)
        sizes.append(pool._dispatcher.caches.pages.sizes.pages)
    assert sizes[1][0] > sizes[0][0]
    assert sizes[1][1] < sizes[0][1]
