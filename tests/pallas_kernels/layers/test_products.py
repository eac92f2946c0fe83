"""Products and norms in 16 bits, on both backends, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxspec as js
from jaxspec.ops.layers.linear import linear, normalise
from jaxspec.ops.layers.parts import Normalisation
from pallas_kernels.support import H100, assuming
from tests.gpus import kernels_in
from tests.models.random_weights import STORED, assert_rows_close, exact_weight, narrow_weight

ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x * special.expit(x),
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}
on_the_kernels = pytest.mark.parametrize("backend", ["pallas"], indirect=True)


def make_case(rows, size, outputs, *parts, stored=None, rank=0, dtype=jnp.bfloat16, **options):
    """A product's arrays and options. Its `parts` are keys of `optional`."""
    options = {"activation": None, "gated": False} | options
    rng, width = np.random.default_rng(0), outputs * (1 + options["gated"])

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape, np.float32)).astype(dtype)

    arrays = {"inputs": normal(rows, size)}
    if stored:
        arrays["weight"] = narrow_weight(stored, (width, size), dtype)
    else:
        arrays["weight"] = normal(width, size, scale=size**-0.5)
    optional = {
        "norm": ("norm", Normalisation(normal(size))),
        "layer": ("norm", Normalisation(normal(size), normal(size), offset=1.0)),
        "bias": ("bias", normal(width)),
        "residual": ("residual", normal(rows, outputs)),
    }
    if rank:
        arrays["adapter"] = normal(rank, size, scale=size**-0.5), normal(width, rank, scale=0.1)
    return arrays | dict(map(optional.get, parts)), options


def run(case, backend, rows=slice(None)):
    arrays = {k: v[rows] if k in ("inputs", "residual") else v for k, v in case[0].items()}
    return np.asarray(jax.jit(functools.partial(linear, **case[1], backend=backend))(**arrays))


def normalised(x, norm):
    x = x if norm.bias is None else x - x.mean(axis=1, keepdims=True)
    x = x / np.sqrt((x**2).mean(axis=1, keepdims=True) + norm.eps) * (norm.weight + norm.offset)
    return x if norm.bias is None else x + norm.bias


def reference(case):
    arrays, options = dict(case[0]), case[1]
    weight = exact_weight(arrays.pop("weight"), arrays.pop("adapter", None))
    arrays = jax.tree.map(lambda x: x.astype(float), arrays)
    x = normalised(arrays["inputs"], arrays["norm"]) if "norm" in arrays else arrays["inputs"]
    x, activation = x @ weight.T + arrays.get("bias", 0), ACTIVATIONS[options["activation"]]
    x = activation(x[:, ::2]) * x[:, 1::2] if options["gated"] else activation(x)
    return x + arrays.get("residual", 0)


@pytest.mark.parametrize(
    "case",
    [
        make_case(3, 72, 13, "norm", "bias", activation="silu", gated=True),
        make_case(18, 264, 24, "layer", "residual", activation="gelu_tanh", dtype=jnp.float16),
        make_case(3, 72, 13, "norm", "residual", rank=8, activation="silu", gated=True),
        make_case(3, 72, 13, "bias", rank=72),
        make_case(3, 80, 21, "norm", "bias", stored="int8", activation="silu", gated=True),
        make_case(9, 144, 40, "residual", stored="fp8 blocks", rank=8),
    ],
    ids=["fused norm", "norm of its own", "adapter", "high rank", "int8", "FP8 with an adapter"],
)
def test_a_product_matches_the_reference(backend, case):
    assert_rows_close(run(case, backend), reference(case))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "parts", "options"),
    [
        ((4096, 14_336), ["norm"], {"activation": "silu", "gated": True}),
        ((3072, 1024), ["residual"], {}),
        ((576, 960), ["norm", "bias"], {"activation": "gelu", "dtype": jnp.float16}),
        ((2560, 992), ["bias", "residual"], {"activation": "gelu_tanh", "gated": True}),
        ((768, 50_257), ["layer"], {}),
        ((8200, 1001), ["layer", "bias", "residual"], {"activation": "relu"}),
        ((2560, 6144), ["norm", "bias"], {"rank": 48}),
        ((2560, 9728), ["norm"], {"rank": 32, "activation": "silu", "gated": True}),
        ((4096, 2560), ["residual"], {"rank": 136}),
        ((2560, 9728), ["norm"], {"stored": "int8", "activation": "silu", "gated": True}),
        ((9728, 2560), ["residual"], {"stored": "int8"}),
        ((576, 960), ["norm", "bias"], {"stored": "int8", "rank": 72, "dtype": jnp.float16}),
        ((768, 50_257), ["layer"], {"stored": "int8"}),
        ((4096, 2560), ["residual"], {"stored": "fp8 blocks", "rank": 16}),
        ((2880, 32), ["bias"], {}),
        (
            (1024, 512),
            ["norm"],
            {"stored": "int8", "rank": 32, "activation": "silu", "gated": True},
        ),
    ],
)
def test_a_row_has_the_same_bits_among_any_others(sizes, parts, options):
    case = make_case(1100, *sizes, *parts, **options)
    whole = run(case, "pallas")
    assert_rows_close(whole, reference(case))
    for rows in (
        slice(7, 8),
        slice(3, 14),
        slice(50, 114),
        slice(100, 356),
        slice(9, 305),
        slice(1096),
    ):
        np.testing.assert_array_equal(run(case, "pallas", rows), whole[rows])


@pytest.mark.kernels
@on_the_kernels
@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.gpu)])
def test_a_narrow_weight_gives_the_bits_of_one_widened_before(backend, stored, dtype):
    arrays, _ = make_case(3, 288, 32, stored=stored, dtype=dtype)
    product = functools.partial(linear, arrays["inputs"], dtype=jnp.float32, backend=backend)
    weight = arrays["weight"]
    if weight.group:
        wanted = product(weight.widen())
    else:
        wanted = product(weight.values.astype(dtype)) * weight.scales[:, 0]
    np.testing.assert_array_equal(product(weight), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 264])
def test_a_new_adapter_changes_no_bit(rows):
    arrays, options = make_case(rows, 1024, 512, "norm", rank=32, activation="silu", gated=True)
    a, b = arrays.pop("adapter")
    adapted = arrays | {"adapter": (a, np.zeros_like(b))}, options
    np.testing.assert_array_equal(run(adapted, "pallas"), run((arrays, options), "pallas"))


@pytest.mark.kernels
@on_the_kernels
def test_a_fused_norm_has_the_bits_of_one_alone(backend):
    case = arrays, options = make_case(3, 72, 13, "norm", "bias", activation="silu", gated=True)
    inputs = js.rms_norm(arrays["inputs"], arrays["norm"].weight, backend=backend)
    apart = js.linear(inputs, arrays["weight"], bias=arrays["bias"], **options, backend=backend)
    np.testing.assert_array_equal(apart, run(case, backend))


def test_a_norm_matches_the_reference(backend):
    arrays, _ = make_case(5, 1096, 1, "layer")
    wanted = normalised(
        *jax.tree.map(lambda x: x.astype(float), (arrays["inputs"], arrays["norm"]))
    )
    assert_rows_close(normalise(arrays["inputs"], arrays["norm"], backend=backend), wanted)


@pytest.mark.kernels
@on_the_kernels
def test_derivatives_are_those_of_xla_in_float32(backend):
    arrays, options = make_case(
        4, 64, 16, "norm", "bias", "residual", activation="silu", gated=True
    )

    @functools.partial(jax.jit, static_argnames="backend")
    def derivatives(arrays, backend):
        def total(arrays):
            return jnp.sin(linear(**arrays, **options, backend=backend).astype("float32") / 4).sum()

        return jax.jvp(jax.grad(total), (arrays,), (arrays,))

    wanted = derivatives(jax.tree.map(np.float32, arrays), "xla")
    for got, exact in zip(
        *map(jax.tree.leaves, (derivatives(arrays, backend), wanted)), strict=True
    ):
        assert np.linalg.norm(np.float32(got) - exact) < 2**-5 * np.linalg.norm(exact)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rows", "outputs"), [(1, 8192), (2048, 8192), (701, 8192), (712, 1000), (712, 992)]
)
def test_full_sizes_lower(rows, outputs):
    def up(inputs, weight, scale):
        return linear(inputs, weight, norm=Normalisation(scale), activation="silu", gated=True)

    shapes = [(rows, 2048), (2 * outputs, 2048), (2048,)]
    kernels = {"linear"} if rows == 1 else {"norm", "linear"}
    with assuming(H100):
        assert kernels_in(up, *(jax.ShapeDtypeStruct(s, "bfloat16") for s in shapes)) == kernels


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("rows", "stored", "launches"), [(2, None, 1), (264, None, 3), (264, "int8", 3)]
)
def test_an_adapter_takes_no_launch_of_its_own_for_few_rows(rows, stored, launches):
    arrays, options = make_case(rows, 128, 64, "norm", stored=stored, rank=16)
    with assuming(H100):
        traced = jax.jit(functools.partial(linear, **options)).trace(**arrays)
        assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == launches


def test_any_leading_axes_are_rows():
    inputs, weight = np.arange(6.0).reshape(1, 2, 3), np.eye(2, 3)
    assert js.linear(inputs, weight).tolist() == [[[0, 1], [3, 4]]]
    assert js.linear(inputs[0, 1], weight, residual=np.ones(2)).tolist() == [4, 5]
    assert js.linear(inputs[:, :0], weight).shape == (1, 0, 2)
    np.testing.assert_allclose(js.rms_norm(np.array([3.0, -3]), np.array([1.0, 2])), [1, -2], 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: js.linear(x, x.T), r"weight must have shape \[outputs, inputs\]"),
        (lambda x: js.linear(x.astype(int), x), "inputs must hold floating-point"),
        (lambda x: js.linear(x, x, bias=x[0]), r"bias must have shape \(3,\); got \(8,\)"),
        (lambda x: js.linear(x, x, residual=x), r"residual must have shape \(3, 3\)"),
        (lambda x: js.linear(x, x, activation="tanh"), "activation must be None or one of"),
        (lambda x: js.linear(x, x, activation="silu", gated=True), "an even number of rows"),
        (lambda x: js.linear(x, x[:2], gated=True), "gated needs an activation"),
        (lambda x: js.linear(x, x, dtype=int), "dtype must be a floating-point type"),
        (lambda x: js.rms_norm(x, x), r"weight must have shape \(8,\)"),
        (lambda x: js.rms_norm(x[0, 0], x[0]), "at least one axis"),
        (lambda x: js.rms_norm(x, x[0], eps=-1), "eps must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(np.ones((3, 8), np.float32))
