"""What debugging, `vmap` and repeated calls need, beyond equal results."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxspec as js
from tests.compilations import compilations
from tests.modes.calls import PROMPTS, SIZES, numbers, params, table
from tests.tables import BUSHY, VOCAB

pytestmark = pytest.mark.modes

KEY = jax.random.key(0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Watching:
    """A processor that shows its logits to a function."""

    watch: object = field(metadata={"static": True})

    def init(self, sequences, stop, vocab_size):
        return ()

    def advance(self, state, token):
        return state

    def apply(self, state, logits, params):
        self.watch(logits)
        return logits, params


@pytest.mark.parametrize(
    "run",
    [
        lambda **options: js.generate(KEY, table(), PROMPTS, drafter=BUSHY, **options),
        lambda **options: js.beam_search(table(), PROMPTS, num_beams=2, **options),
    ],
    ids=["generate", "beam_search"],
)
def test_without_jit_a_processor_sees_values(run):
    seen = []
    with jax.disable_jit():
        run(processors=[Watching(lambda logits: seen.append(np.asarray(logits)))], **SIZES)
    np.testing.assert_allclose(np.diff(seen[0][1]), np.diff(table().logits_after([3])), atol=1e-6)


def test_a_processor_runs_under_standard_promotion_unless_it_asks_for_more():
    def add_bias(logits):
        return logits + jnp.zeros(VOCAB)

    def process(watch):
        js.process_logits([Watching(watch)], js.Sequences.start(PROMPTS, 3), numbers(2, VOCAB))

    with jax.numpy_rank_promotion("raise"):
        process(add_bias)
    with pytest.raises(ValueError, match="could not be broadcast"):
        process(jax.numpy_rank_promotion("raise")(add_bias))


@pytest.mark.parametrize("mapped", ["key", "model"])
def test_vmap_of_generate_gives_each_call_and_no_warning(mapped):
    def tokens(given):
        arguments = {"key": KEY, "model": table()} | {mapped: given}
        return js.generate(**arguments, prompts=PROMPTS, params=params(), **SIZES).tokens

    each = [jax.random.key(1), jax.random.key(2)] if mapped == "key" else [table(1), table(2)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)
    np.testing.assert_array_equal(jax.vmap(tokens)(stacked), [tokens(one) for one in each])


def test_a_scalar_in_another_form_compiles_nothing():
    logits, sequences = numbers(2, VOCAB), js.Sequences.start(PROMPTS, 3)

    def run(real, integer):
        params = js.SamplingParams(real, integer, real, real)
        js.sample(KEY, logits, params, position=integer)
        js.process_logits(
            [js.Penalties(real), js.NoRepeatNgram(integer)], sequences, logits, params
        )
        js.generate(KEY, table(), PROMPTS, params, max_new_tokens=integer)

    others = [
        (np.float64(0.5), np.int64(3)),
        (np.array(0.5, np.float32), np.array(3)),
        (jnp.float32(0.5), jnp.int32(3)),
        (jnp.asarray(0.5), jnp.asarray(3)),
        (jnp.bfloat16(0.5), jnp.uint8(3)),
        (1, 3),
    ]
    run(0.7, 2)
    with compilations() as compiled:
        for real, integer in others:
            run(real, integer)
    assert compiled == []
