"""What processors and records add to a round: `python -m benchmarks.generation.controls`."""

import argparse
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jaxspec as js
from benchmarks.generation.timing import print_table, seconds_a_round, side_by_side
from benchmarks.kernels.inputs import pool
from jaxspec.decoding.options import Options

BATCH, VOCAB_SIZE, PROMPT_LENGTH, CAPACITY, DRAFTS = 64, 151_936, 512, 512, 4
TURNS = 7
SETTINGS = {"top-p": js.SamplingParams(top_p=0.9), "no filter": js.SamplingParams()}


class Control(NamedTuple):
    processors: Sequence[js.Processor] = ()
    records: Options = {}  # noqa: RUF012


CONTROLS = {
    "Nothing": Control(),
    "`Penalties`": Control([js.Penalties(1.1, 0.1, 0.1)]),
    "`NoRepeatNgram`": Control([js.NoRepeatNgram(3)]),
    "`BadWords`": Control([js.BadWords([[index, index + 1] for index in range(16)])]),
    "`logprobs`": Control(records={"logprobs": True}),
    "`top_logprobs=5`": Control(records={"top_logprobs": 5}),
    "`logprobs`, `entropy` and `kept_tokens=64`": Control(
        records={"logprobs": True, "entropy": True, "kept_tokens": 64}
    ),
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RealRows:
    """A one-layer model whose head gives a real row of logits, which the last token chooses."""

    layer: js.Transformer
    rows: Array
    vocab_size = VOCAB_SIZE
    context_length = None
    eos = ()

    def forward(
        self,
        cache: js.KVCache,
        block: js.Block,
        pending: Sequence[js.PendingKV] | None = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> js.ModelOutput:
        output = self.layer.forward(cache, block, pending, layers=layers)
        chosen = jax.nn.one_hot(block.tokens % len(self.rows), len(self.rows), dtype=jnp.bfloat16)
        # Too little to change the row, but XLA cannot drop the layer.
        return replace(output, hidden=chosen + 1e-9 * output.hidden[..., : len(self.rows)])

    def head(self, hidden: Array) -> Array:
        return jnp.matmul(hidden, self.rows, preferred_element_type=jnp.float32)

    def init_cache(self, batch_size: int, capacity: int) -> js.PyTree:
        return self.layer.init_cache(batch_size, capacity)

    def commit(
        self, cache: js.KVCache, pending: Sequence[js.PendingKV], nodes: Array, count: Array
    ) -> js.KVCache:
        return cache.commit(pending, nodes, count)

    def embed(self, tokens: Array) -> Array:
        return self.layer.embed(tokens)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class GreedyDrafter:
    """Looks up the chain that `RealRows` would decode greedily, so drafts are often accepted."""

    best: Array
    max_depth: int = field(metadata={"static": True})

    def init(self, target: js.Model, sequences: js.Sequences) -> None:
        return None

    def prefill(self, state: None, target: js.Model, seen: js.TargetPass) -> None:
        return None

    def propose(self, state: None, context: js.DraftContext) -> js.DraftTree:
        tokens = [context.root]
        for _ in range(self.max_depth):
            tokens.append(self.best[tokens[-1] % len(self.best)])
        return js.DraftTree.chain(context.root, jnp.stack(tokens[1:], axis=1))

    def update(
        self, state: None, target: js.Model, tree: js.DraftTree, seen: js.TargetPass
    ) -> None:
        return None


def measure(names: Sequence[str]) -> dict[str, list[float]]:
    """For each control, microseconds a round under each setting, without drafts and with."""
    config = js.TransformerConfig(
        vocab_size=VOCAB_SIZE,
        context_length=2048,
        width=256,
        num_layers=1,
        num_heads=4,
        mlp_width=1024,
    )
    rows, _ = pool("real", VOCAB_SIZE, "bfloat16")
    model = RealRows(js.Transformer(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16), rows)
    drafters = None, GreedyDrafter(rows.argmax(axis=-1), DRAFTS)
    prompts = np.random.default_rng(0).integers(VOCAB_SIZE, size=(BATCH, PROMPT_LENGTH))

    def start(name: str, params: js.SamplingParams, drafter: js.Drafter | None) -> js.DecodingState:
        processors, records = CONTROLS[name]
        state = js.init(
            *(jax.random.key(0), model, prompts, params),
            max_new_tokens=CAPACITY,
            drafter=drafter,
            processors=processors,
            **records,
        )
        return js.decode(state, model, drafter=drafter, processors=processors, max_rounds=0)

    first = next(iter(SETTINGS.values()))
    side_by_side(functools.partial(start, name, first, each) for name in names for each in drafters)

    def column(params: js.SamplingParams, drafter: js.Drafter | None) -> np.ndarray:
        """The controls take turns, so that a drift in the host's speed reaches them all."""
        runs = [(start(n, params, drafter), model, drafter, CONTROLS[n].processors) for n in names]
        return np.median([[seconds_a_round(*run) for run in runs] for _ in range(TURNS)], axis=0)

    columns = [column(params, each) for params in SETTINGS.values() for each in drafters]
    return dict(zip(names, (1e6 * np.transpose(columns)).tolist(), strict=True))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    times = measure(list(CONTROLS))
    columns = [f"{name}, {drafts} drafts" for name in SETTINGS for drafts in (0, DRAFTS)]
    lines = (
        [
            name,
            *(
                f"{time:.0f} ({time / base:.2f})"
                for time, base in zip(own, times["Nothing"], strict=True)
            ),
        ]
        for name, own in times.items()
    )
    print_table(f"Microseconds a round at batch {BATCH}, and as multiples", ["On", *columns], lines)


if __name__ == "__main__":
    main()
