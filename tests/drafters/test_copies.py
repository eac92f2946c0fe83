"""A round writes each cache where it lies. XLA copies one whose reads it cannot put first."""

import re
from dataclasses import replace

import jax
import pytest
from flax import nnx

import jaxspec as js

CONFIG = js.TransformerConfig(
    vocab_size=16, context_length=128, width=8, num_layers=1, num_heads=1, mlp_width=8
)


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="its XLA drops barriers too early")
@pytest.mark.parametrize("kind", ["model", "eagle", "block"])
def test_no_cache_is_copied_in_the_loop(kind):
    rngs = nnx.Rngs(0)
    target = js.Transformer(replace(CONFIG, num_layers=2), rngs=rngs)
    shape = js.TargetProfile.of(target), CONFIG, [0, 1]
    drafter = {
        "model": js.ModelDrafter(js.Transformer(CONFIG, rngs=rngs), 2),
        "eagle": js.EagleDrafter(js.EagleNetwork(*shape, rngs=rngs), 2),
        "block": js.BlockDrafter(js.BlockNetwork(*shape, block_size=3, mask_token=0, rngs=rngs)),
    }[kind]
    state = jax.eval_shape(
        lambda: js.init(jax.random.key(0), target, [[1]] * 3, max_new_tokens=64, drafter=drafter)
    )
    decode = jax.jit(lambda *x: js.decode(x[0], x[1], drafter=x[2]), donate_argnums=0)
    program = decode.lower(state, target, drafter).compile().as_text()

    cache = re.escape(str([*state.cache.keys[0].shape]).replace(" ", ""))
    assert re.search(rf"{cache}\S* (scatter|dynamic-update-slice)\(", program)
    assert not re.search(rf"{cache}\S* copy\(", program)
