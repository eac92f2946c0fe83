"""The XLA implementations' paths for accelerators and for long rows, seldom reached elsewhere."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from jaxspec import ops
from jaxspec.ops.logits.xla import cutoff as cutoffs
from tests import oracle, rows

SIZE = 151_936


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr("jaxspec.ops.logits.xla.control.on_cpu", lambda: False)
    # Untouched by `jit`, whose cache would not tell the two kinds of device apart.
    monkeypatch.setattr(cutoffs, "_filter", cutoffs._filter.__wrapped__)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.usefixtures("as_on_an_accelerator")
def test_the_search_of_several_bits_a_pass(dtype):
    assert_cutoffs_are_right(1500, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_that_a_cpu_takes_one_at_a_time(dtype):
    assert_cutoffs_are_right(17_001, dtype)


def assert_cutoffs_are_right(size, dtype):
    logits, params, settings = rows.cases(size, jnp.dtype(dtype))
    find = jax.jit(lambda rows: ops.find_cutoff(rows, details=True))
    cutoff = find(ops.LogitRows(jnp.asarray(logits), params, size, "xla"))
    kept = np.asarray(cutoff.keeps(jnp.asarray(logits), jnp.arange(size)))
    assert kept.sum(axis=1).tolist() == cutoff.kept.tolist()
    for row, keeps, mass, setting in zip(logits, kept, cutoff.mass.tolist(), settings, strict=True):
        wanted = rows.expected_probs(row, setting, keeps.sum())
        assert keeps[oracle.ranking(row)[: keeps.sum()]].all(), setting
        assert mass == pytest.approx(1 / wanted.max(), rel=1e-5), setting


def test_long_rows_are_ranked_in_two_steps_with_their_ties(compiled_backend):
    logits = np.stack(list(rows.kinds_of_row(33_001).values())).astype(jnp.bfloat16)
    best = js.sorted_candidates(logits, js.SamplingParams(top_k=100), 128, backend=compiled_backend)
    for row, tokens, kept in zip(logits, best.tokens.tolist(), best.kept.tolist(), strict=True):
        assert kept == oracle.num_kept(row, top_k=100)
        assert tokens == [*oracle.ranking(row)[:kept], *[-1] * (128 - kept)]


def test_a_nan_anywhere_in_a_long_row_flags_it(compiled_backend):
    logits = np.zeros((4, 33_001), np.float32)
    logits[[0, 1, 2], [0, 20_000, 33_000]] = np.nan
    drawn = js.sample(jax.random.key(0), logits, backend=compiled_backend)
    assert drawn.ok.tolist() == [False, False, False, True]


@pytest.mark.usefixtures("as_on_an_accelerator")
def test_the_twins_lower_for_tpu_and_rocm_without_a_long_sort_or_scatter():
    def steps(key, logits, tokens):
        options = {"params": js.SamplingParams(), "backend": "xla"}
        chain = js.DraftTree.chain(tokens[:, 0], tokens[:, 1:], logits=logits[:, 1:])
        tree = js.DraftTree(tokens, chain.parents // 2, chain.num_nodes, 2, chain.logits)
        return (
            js.sample(key, logits, **options),
            js.sorted_candidates(logits, **options),
            js.token_logprobs(logits, tokens, **options),
            js.verify_block(key, chain, logits, **options),
            js.verify_rejection(key, tree, logits, **options),
        )

    shapes = jax.ShapeDtypeStruct((64, 3, SIZE), "float32"), jax.ShapeDtypeStruct((64, 3), "int32")
    traced = jax.jit(steps).trace(jax.random.key(0), *shapes)
    for platform in ("tpu", "rocm"):
        assert "stablehlo.while" in traced.lower(lowering_platforms=(platform,)).as_text()

    def equations(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)

    slow = [
        e for e in equations(traced.jaxpr) if re.match("sort|top_k|scatter|cum", e.primitive.name)
    ]
    assert slow
    assert max(e.invars[0].aval.shape[-1] for e in slow) <= SIZE // 64
