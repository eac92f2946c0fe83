"""The kernels lower for CUDA, in the forms that the interpreter does not see."""

import jax
import pytest

import jaxspec as js
from pallas_kernels.support import H100, assuming
from tests.gpus import kernels_in

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("batch", "size", "dtype"),
    [(1, 151_936, "bfloat16"), (256, 50_257, "float16"), (20, 32_001, "float32")],
)
def test_every_kernel_lowers(batch, size, dtype):
    def run(key, logits, draft_logits, tokens):
        chain = js.DraftTree.chain(tokens[:, 0], tokens[:, 1:], logits=draft_logits)
        tree = js.DraftTree(tokens, chain.parents // 2, chain.num_nodes, 2, draft_logits)
        model = js.FunctionModel(lambda ids: logits[:, :1] + ids[..., None], vocab_size=size)
        records = {
            "logprobs": batch == 1,
            "entropy": True,
            "kept_tokens": 200 if batch == 1 else 300,
        }
        return (
            js.generate(key, model, tokens, max_new_tokens=1, **records),
            (js.verify_block if batch == 1 else js.verify_rejection)(key, chain, logits),
            js.verify_rejection(key, tree, logits),
        )

    shapes = [jax.ShapeDtypeStruct((batch, slots, size), dtype) for slots in (3, 2)]
    with assuming(H100):
        found = kernels_in(
            run, jax.random.key(0), *shapes, jax.ShapeDtypeStruct((batch, 3), "int32")
        )
    assert found == {"summarise", "draw", "candidates", "cutoff", "entropy", "verify", "siblings"}
