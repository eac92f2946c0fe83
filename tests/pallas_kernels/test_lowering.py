"""The kernels lower for CUDA, in the forms that the interpreter does not see."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxspec as js
from jaxspec.core.params import SamplingParams
from jaxspec.ops import Drafts, Seeds

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("batch", "size", "dtype"),
    [(1, 151_936, "bfloat16"), (256, 50_257, "float16"), (20, 32_001, "float32")],
)
def test_every_kernel_lowers(batch, size, dtype):
    from jaxspec.ops import pallas

    def run(logits, draft_logits, tokens):
        params, options = SamplingParams(), {"vocab_size": size, "details": batch == 1}
        seeds = Seeds(jnp.zeros(2, jnp.uint32), jnp.int32(0), by_index=True)
        drafts = Drafts(tokens, jnp.int32(2), draft_logits, None)
        return (
            pallas.draw(logits, params, seeds, **options),
            pallas.select_sorted(logits, params, vocab_size=size, limit=200),
            pallas.verify(logits, params, drafts, params, seeds, draft_vocab_size=size, **options),
        )

    shapes = [jax.ShapeDtypeStruct((batch, slots, size), dtype) for slots in (3, 2)]
    traced = jax.jit(run).trace(*shapes, jax.ShapeDtypeStruct((batch, 2), "int32"))
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    for kernel in ("summarise", "draw", "candidates", "cutoff", "verify"):
        assert f"jaxspec_{kernel}" in program


@pytest.mark.parametrize(
    ("batch", "rows", "nodes", "head_dim"), [(1, 4, 1, 128), (64, 768, 256, 64)]
)
def test_attention_lowers(batch, rows, nodes, head_dim):
    from jaxspec.ops.attention import attend

    def heads(size):
        return jax.ShapeDtypeStruct((batch, 8, size, head_dim), "bfloat16")

    visible = jax.ShapeDtypeStruct((batch, rows, nodes), "bool")
    lengths = jax.ShapeDtypeStruct((batch,), "int32")
    arguments = heads(rows), (heads(nodes),) * 2, visible, (heads(2048),) * 2, lengths, 0.1
    traced = jax.jit(attend, static_argnums=5).trace(*arguments)
    assert "jaxspec_attend" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_16_bit_model_decodes_on_both_cache_kernels(monkeypatch):
    monkeypatch.setattr(
        "jaxspec.ops.attention.backend_info", lambda _: js.BackendInfo("pallas", "")
    )
    sizes = {"width": 64, "num_layers": 2, "num_heads": 1, "mlp_width": 8}
    config = js.TransformerConfig(vocab_size=9, context_length=64, **sizes)
    model = jax.eval_shape(lambda: js.Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16))
    run = jax.jit(lambda key, model: js.generate(key, model, [[1, 2]], max_new_tokens=4).tokens)
    program = run.trace(jax.random.key(0), model).lower(lowering_platforms=("cuda",)).as_text()
    assert "jaxspec_attend" in program
    assert "jaxspec_append" in program
