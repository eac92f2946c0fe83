"""A scheduler on a mesh: pages for a split model, and a replica for each slice of the data axis."""

import functools
import itertools
from dataclasses import replace

import jax
import numpy as np
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling import batch
from jaxspec.scheduling.replica import Replica, SliceThread
from tests.compilations import compilations
from tests.models.tiny import DELTA_NET, tiny_model
from tests.sharding.layouts import Layout, split, traffic

pytestmark = pytest.mark.sharding

KEY, LAYOUT = jax.random.key(0), Layout("explicit", 2, 2)
OLD, NEW = (tiny_model(seed, num_layers=1, context_length=64) for seed in (0, 1))
SYSTEM = [1, 2, 3, 4, 5, 6, 7, 8, 9]
PROMPTS = [SYSTEM + [n] * n for n in range(1, 6)]
SIZES = {"batch_size": 2, "page_size": 4, "prompt_capacity": 16, "capacity": 24}


def scheduler(model, **options):
    usual = {"max_new_tokens": 5, "num_samples": 2, "logprobs": True, **SIZES}
    return js.Scheduler(KEY, model, js.SamplingParams(top_p=0.9), **usual | options)


def run(pool, prompts=PROMPTS):
    for prompt in prompts:
        pool.add(prompt)
    return list(pool)


def assert_same(got, wanted):
    got, wanted = (sorted(done, key=lambda x: (x.index, x.sample)) for done in (got, wanted))
    for one, other in zip(got, wanted, strict=True):
        assert replace(one, output=None) == replace(other, output=None)
        np.testing.assert_allclose(one.output.logprobs, other.output.logprobs, atol=1e-4)


@functools.cache
def on_one_device():
    return run(scheduler(OLD))


def replicas(pool):
    return list(pool._dispatcher._local.values())


def test_replicas_of_a_split_model_share_prefixes_and_give_one_devices_tokens():
    pool = scheduler(split(OLD, LAYOUT))
    done = run(pool)
    assert_same(done, on_one_device())
    # Each replica prefills the system prompt once, and each request's own tokens but the last.
    assert pool.stats.prefilled_tokens == 2 * len(SYSTEM) + sum(range(5))
    homes = {(each.index, each._rollout.replica) for each in done}
    assert homes == {(0, 0), (1, 1), (2, 0), (3, 1), (4, 0)}
    for replica, devices in zip(replicas(pool), LAYOUT.mesh.devices, strict=True):
        shards = replica.caches._cache.keys[0].addressable_shards
        assert {(each.device, each.data.shape[1]) for each in shards} == {(x, 1) for x in devices}


def test_later_turns_and_repeated_prompts_go_where_their_prefix_is():
    def play(pool):
        first = sorted(run(pool, PROMPTS[:2]), key=lambda each: each.index)
        before = pool.stats.prefilled_tokens
        for each in reversed(first):
            pool.add([3], after=each)
        return list(pool), pool.stats.prefilled_tokens - before

    (done, prefilled), (wanted, least) = play(scheduler(split(OLD, LAYOUT))), play(scheduler(OLD))
    assert_same(done, wanted)
    assert prefilled == least == 4

    alone = [js.Request(SYSTEM, num_samples=1)] * 4
    homes = {x.index: x._rollout.replica for x in run(scheduler(split(OLD, LAYOUT)), alone)}
    assert homes == {0: 0, 1: 0, 2: 1, 3: 1}  # Until a batch is full.


def test_packed_prefill_runs_on_a_mesh_and_a_round_in_xla_moves_no_page(monkeypatch):
    calls, run_in_place = [], batch.run_in_place

    def spy(*arguments):
        if not calls:
            calls.append(traffic(jax.jit(run_in_place).lower(*arguments).compile()))
        return run_in_place(*arguments)

    monkeypatch.setattr(batch, "run_in_place", spy)
    monkeypatch.setattr(PagedCache, "is_on_kernels", lambda *_: True)  # XLA stands in for them.
    done = run(pool := scheduler(split(OLD, Layout("auto", 1, 2)), page_size=64))
    monkeypatch.undo()
    assert_same(done, on_one_device())
    assert replicas(pool)[0].caches._packs
    assert max(calls[0]) < 64 * OLD.config.head_dim


@pytest.mark.parametrize(
    ("sampler", "trainer"),
    [(LAYOUT, LAYOUT), (LAYOUT, Layout("auto", 2, 4)), (None, LAYOUT)],
    ids=["one mesh", "another mesh", "one device"],
)
def test_a_trainers_weights_come_without_the_host(sampler, trainer, monkeypatch):
    def play(pool, new):
        for prompt in PROMPTS[:2]:
            pool.add(js.Request(prompt, num_samples=1))
        done = pool.step() + pool.step()
        with monkeypatch.context() as patch:  # On a CPU, JAX's transfer guard notices nothing.
            kind, read = type(KEY._base_array), type(KEY._base_array)._value.fget

            def unless_a_weight(array):
                assert array.dtype != np.float32 or array.shape[0] == 1
                return read(array)

            patch.setattr(kind, "_value", property(unless_a_weight))
            pool.set_model(new)
        done += pool.step()
        for _, variable in nnx.to_flat_state(nnx.state(new, nnx.Param)):
            variable[...] *= 0.5
        return done + list(pool)

    pool = scheduler(split(OLD, sampler, "data") if sampler else OLD)
    done = play(pool, split(NEW, trainer, "data"))
    assert_same(done, play(scheduler(OLD), jax.tree.map(lambda weight: weight, NEW)))
    assert (done[0].versions, pool.version) == ([0, 0, 1, 2, 2], 2)
    if sampler:
        weight = replicas(pool)[1].decoder.model.layers[0].mlp.down.weight[...]
        assert weight.addressable_data(0).shape == (8, 24)


def test_a_replica_uses_the_buffers_of_a_model_that_is_laid_out_for_it():
    def buffers(models):
        leaves = itertools.chain(*map(jax.tree.leaves, models))
        return {x.data.unsafe_buffer_pointer() for leaf in leaves for x in leaf.addressable_shards}

    model = split(OLD, LAYOUT)
    assert buffers(each.decoder.model for each in replicas(scheduler(model))) == buffers([model])


def test_finish_running_cancel_and_peek_reach_every_replica():
    pool = scheduler(model := split(OLD, LAYOUT))
    for prompt in PROMPTS:
        pool.add(prompt)
    assert pool.step() == []
    assert [len(x.tokens) for index in range(3) for x in pool.peek(index)] == [1] * 4 + [0] * 2
    assert (pool.stats.running, pool.stats.waiting) == (4, 6)
    assert [pool.cancel(1), pool.cancel(1), pool.cancel(4)] == [True, False, True]
    pool.set_model(model, finish_running=True)
    done = list(pool)
    assert {(each.index, *set(each.versions)) for each in done} == {(0, 0), (2, 1), (3, 1)}
    wanted = [each for each in on_one_device() if each.index in (0, 2, 3)]
    assert_same([replace(each, versions=[0] * 5) for each in done], wanted)


def test_a_replica_prefills_between_rounds_and_finishes_only_what_has_begun(monkeypatch):
    monkeypatch.setattr("jaxspec.scheduling.caches._PREFILL_PER_CPU_ROUND", 4)

    def play(model):
        pool = scheduler(model, prefill_chunk_size=4, num_samples=1)
        for prompts in ([[1], [2]], [[3, *SYSTEM], [4, *SYSTEM]]):
            for prompt in prompts:
                pool.add(prompt)
            pool.step()
        prefilled = pool.stats.prefilled_tokens
        pool.set_model(model, finish_running=True)
        return list(pool), prefilled

    (done, prefilled), (wanted, _) = play(split(OLD, LAYOUT)), play(OLD)
    assert prefilled == 2 * 4
    assert {(each.index, *set(each.versions)) for each in done} == {(0, 0), (1, 0), (2, 1), (3, 1)}
    assert_same(done, wanted)


@pytest.mark.parametrize("method", ["add", "run_rounds", "set_decoder"])
def test_an_exception_in_one_replica_loses_nothing(method, monkeypatch):
    pool, plain, calls = scheduler(model := split(OLD, LAYOUT)), getattr(Replica, method), []

    def failing(replica, *arguments):
        plain(replica, *arguments)
        if replica is replicas(pool)[1] and not calls:
            calls.append(method)
            raise KeyboardInterrupt

    monkeypatch.setattr(Replica, method, failing)
    done, steps = [], [functools.partial(pool.add, prompt) for prompt in PROMPTS]
    for step in [*steps, lambda: pool.set_model(model), lambda: done.extend(pool)]:
        try:
            step()
        except KeyboardInterrupt:
            step()
    assert calls
    assert_same(done, [replace(each, versions=[1] * 5) for each in on_one_device()])


def test_recurrent_layers_a_drafter_and_processors_on_a_mesh_compile_ahead():
    whole = tiny_model(mixers=(DELTA_NET, OLD.config.mixer(0)), context_length=64)
    bias = js.LogitBias(np.linspace(0, 1, 16))

    def start(model, bias):
        options = {"drafter": js.NgramDrafter(1), "processors": [bias]}
        return scheduler(model, batch_size=1, **options)

    with jax.set_mesh(Layout("auto", 1, 2).mesh):
        pool = start(split(whole, Layout("auto", 1, 2)), jax.device_put(bias, jax.P()))
        pool.compile()
        pool.add([1])  # Which fetches the requests' keys.
        with compilations() as names:
            done = run(pool)
    assert names == []
    assert_same(done, run(start(whole, bias), [[1], *PROMPTS]))
    assert replicas(pool)[0].batch._state.cache[0].matrices.addressable_data(0).shape[1] == 1


def test_the_default_pool_counts_the_memory_of_every_device_that_has_heads(monkeypatch):
    def memory_stats(device):
        return {"bytes_limit": 2**12, "bytes_in_use": 2**11 * (device.id == 3)}

    monkeypatch.setattr(type(jax.devices()[0]), "memory_stats", memory_stats)
    for devices, pages in ((2, 8), (4, 4)):  # Four devices cannot share out two heads.
        pool = scheduler(split(OLD, Layout("auto", 4 // devices, devices)))
        assert {each.caches._budget.widest for each in replicas(pool)} == {pages}


def test_a_replica_runs_under_the_callers_settings():
    thread = SliceThread(LAYOUT.mesh)
    with jax.default_matmul_precision("highest"):
        inside = thread.submit(lambda: jax.default_matmul_precision.value)
    outside = thread.submit(lambda: jax.default_matmul_precision.value)
    assert (inside.result(), outside.result()) == ("highest", None)
