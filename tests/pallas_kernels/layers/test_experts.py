"""The operations of a mixture of experts in 16 bits, on both backends, against NumPy in float64."""

import dataclasses
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import special

from jaxspec.models.network.experts import StackedLinear
from jaxspec.models.network.lora import Factors, LoRA
from jaxspec.ops.backend import insisting
from jaxspec.ops.layers.experts import grouped_linear, mix, route
from jaxspec.ops.layers.parts import ClampedGate, Projection
from tests.models.random_weights import assert_rows_close, exact_weight, narrow_weight, normal

GATES = {
    "silu": lambda gate, value: gate * special.expit(gate) * value,
    ClampedGate(1.0, 1.702): lambda gate, value: (
        np.minimum(gate, 1) * special.expit(1.702 * np.minimum(gate, 1)) * (value.clip(-1, 1) + 1)
    ),
}


def skewed_choices(rows, count, experts):
    """The low experts are popular, and so take several tiles. Nobody chooses the last."""
    noise = np.random.default_rng(0).gumbel(size=(rows, experts - 1))
    return np.argsort(2 * np.log(np.arange(1, experts)) - noise)[:, :count].astype(np.int32)


def make_case(rows, count, experts, size, outputs, gate, bias, stored=None, rank=0):
    """Without a `gate`, each choice has an input of its own, as in the second product."""
    width = outputs * (2 if gate else 1)
    if stored:
        weight = narrow_weight(stored, (experts, width, size))
    else:
        weight = normal(experts, width, size, scale=size**-0.5)
        weight[-1] = np.nan
    factors = normal(experts, rank, size, scale=size**-0.5), normal(experts, width, rank, scale=0.1)
    bias, adapter = normal(experts, width) if bias else None, factors if rank else None
    matrices = Projection(weight, bias, None, gate, bool(gate), adapter)
    return normal(rows, 1 if gate else count, size), skewed_choices(rows, count, experts), matrices


def reference(inputs, chosen, experts):
    inputs = np.broadcast_to(np.float64(inputs), (*chosen.shape, inputs.shape[-1]))
    products = np.zeros((*chosen.shape, experts.weight.shape[1]))
    for expert in np.unique(chosen):
        bias = 0 if experts.bias is None else np.float64(experts.bias[expert])
        own = jax.tree.map(operator.itemgetter(expert), (experts.weight, experts.adapter))
        products[chosen == expert] = inputs[chosen == expert] @ exact_weight(*own).T + bias
    if not experts.gated:
        return products
    return GATES[experts.activation](products[..., ::2], products[..., 1::2])


@pytest.mark.parametrize(
    ("gate", "bias"), [("silu", False), (ClampedGate(1.0, 1.702), True), (None, True)]
)
def test_a_grouped_product_matches_the_reference(backend, gate, bias):
    case = make_case(1 if gate == "silu" else 19, 2, 5, 72, 8, gate, bias)
    assert_rows_close(grouped_linear(*case, backend=backend), reference(*case))


def test_narrow_experts_with_adapters_match_the_reference(backend):
    case = make_case(3, 2, 4, 96, 8, ClampedGate(1.0, 1.702), True, "mxfp4", 8)
    assert_rows_close(grouped_linear(*case, backend=backend), reference(*case))


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
def test_experts_with_adapters_match_the_reference_and_keep_a_rows_bits(backend):
    inputs, chosen, experts = make_case(3, 2, 4, 16, 8, ClampedGate(1.0, 1.702), False)
    module = nnx.eval_shape(lambda: StackedLinear((4, 16, 16), False, "bfloat16", nnx.Rngs(0)))
    module.weight.set_raw_value(experts.weight)
    a, b = (np.float32(normal(4, *shape, scale=0.3)) for shape in ((3, 16), (8, 3)))
    module.lora = LoRA({"up_proj": Factors(a, b, 2.0)}, (("gate_proj", 1), ("up_proj", 1)))
    run = jax.jit(lambda module, *rows: module(*rows, gate=experts.activation))
    with insisting():
        whole, last = run(module, inputs, chosen), run(module, inputs[2:], chosen[2:])
    np.testing.assert_array_equal(last, whole[2:])
    merged = np.float64(experts.weight)
    merged[:, 1::2] += 2 * b @ a
    assert_rows_close(whole, reference(inputs, chosen, dataclasses.replace(experts, weight=merged)))


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
@pytest.mark.parametrize(
    ("rows", "height"), [(13, 2), pytest.param(3000, 64, marks=pytest.mark.gpu)]
)
def test_the_tiles_hold_each_choice_once_under_its_expert(backend, rows, height):
    from pallas_kernels.layers.experts.tiles import ExpertTiles

    for chosen in (skewed_choices(rows, 3, 9), np.tile(np.int32([8, 0, 4]), (rows, 1))):
        experts, choices = jax.device_get(ExpertTiles.of(jnp.array(chosen), 9, height))
        held = [(index, experts[tile]) for (tile, _), index in np.ndenumerate(choices)]
        assert sorted(x for x in held if x[0] != chosen.size) == list(enumerate(chosen.ravel()))
        assert np.sum(experts >= 0) == (-(-np.bincount(chosen.ravel()) // height)).sum()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (8, 128, 2048, 768, "silu", False),
        (8, 128, 768, 2048, None, False),
        (4, 32, 2880, 2880, ClampedGate(1.0, 1.702), True),
        (10, 512, 512, 2048, None, False),
        (8, 32, 2048, 768, "silu", False, None, 32),
        (8, 32, 2048, 768, "silu", False, "int8"),
        (8, 32, 768, 2048, None, False, "fp8 blocks", 16),
        (4, 8, 2880, 2880, ClampedGate(1.0, 1.702), True, "mxfp4"),
    ],
    ids=["Qwen3 up", "Qwen3 down", "gpt-oss", "Qwen3-Next", "adapters", "int8", "FP8", "MXFP4"],
)
def test_a_row_has_the_same_bits_among_any_others(sizes):
    inputs, chosen, experts = case = make_case(1100, *sizes)
    on_device = jax.device_put(experts)
    whole = np.asarray(grouped_linear(inputs, chosen, on_device, backend="pallas"))
    assert_rows_close(whole, reference(*case))
    for rows in (slice(7, 8), slice(3, 8), slice(50, 82), slice(100, 228), slice(9, 305)):
        part = grouped_linear(inputs[rows], chosen[rows], on_device, backend="pallas")
        np.testing.assert_array_equal(part, whole[rows])


@pytest.mark.parametrize(("experts", "renormalise"), [(6, True), (160, False)])
def test_the_best_experts_are_chosen_and_ties_go_to_the_lower(backend, experts, renormalise):
    scores = np.float32(normal(7, experts)).round(1)
    scores[1], scores[2, 1:], scores[6, 3] = 0.5, -np.inf, np.nan
    options = {"count": 3, "renormalise": renormalise, "dtype": jnp.bfloat16}
    shares, chosen = map(np.asarray, route(scores, **options, backend=backend))
    wanted = np.argsort(-scores[:6], kind="stable")[:, :3]
    np.testing.assert_array_equal(chosen[:6], wanted)
    weights = np.take_along_axis(special.softmax(np.float64(scores[:6]), axis=1), wanted, axis=1)
    total = weights.sum(axis=1, keepdims=True) if renormalise else 1
    np.testing.assert_allclose(shares[:6], weights / total, rtol=1e-5)
    assert np.isnan(shares[6]).all()
    assert len({*chosen[6]} & {*range(experts)}) == 3


def test_outputs_are_mixed_by_their_shares(backend):
    terms = [(np.float32(normal(5, count)), normal(5, count, 264)) for count in (3, 1)]
    residual = normal(5, 264)
    wanted = sum(np.einsum("rk,rkd->rd", *map(np.float64, term)) for term in terms) + residual
    assert_rows_close(mix(terms, residual, backend=backend), wanted)


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["pallas"], indirect=True)
def test_rows_that_are_not_in_use_add_no_expert(backend):
    scores, in_use = np.float32(normal(6, 40)), np.array([0, 0, 1, 0, 1, 0], bool)
    chosen = route(scores, in_use, count=2, renormalise=True, dtype="bfloat16", backend=backend)[1]
    np.testing.assert_array_equal(chosen, np.argsort(-scores)[[2, 2, 2, 2, 4, 4], :2])
