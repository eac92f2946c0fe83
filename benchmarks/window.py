"""Time a token and memory, as a generation runs ten times longer, with and without a window.

python -m benchmarks.window [--model NAME] [--tokens 500] [--window 128] [--sinks 4]
"""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

import jaxspec as js
from benchmarks.clock import timed

REPEATS = 3


class Case(NamedTuple):
    run: Callable[[], jax.Array]
    cache_bytes: int
    peak_bytes: int


def prepare(model: js.Transformer, tokens: int) -> Case:
    """A whole generation of exactly `tokens`, compiled, and the memory that XLA plans for it."""
    options = {"max_new_tokens": tokens, "capacity": tokens, "stop": js.Stop(eos=[])}
    key, prompts = jax.random.key(0), [list(b"The ")]

    def generate(model: js.Transformer) -> jax.Array:
        return js.generate(key, model, prompts, **options).lengths

    compiled: Any = jax.jit(generate).lower(model).compile()
    assert compiled(model).item() == tokens
    cache = jax.eval_shape(lambda: js.init(key, model, prompts, **options).cache)
    cache_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(cache))
    peak_bytes = compiled.memory_analysis().temp_size_in_bytes
    return Case(lambda: compiled(model).block_until_ready(), cache_bytes, peak_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or hub name; the toy target by default")
    parser.add_argument("--tokens", type=int, default=500, help="the shorter run's length")
    parser.add_argument("--window", type=int, default=128)
    parser.add_argument("--sinks", type=int, default=4)
    arguments = parser.parse_args()
    model = js.load_model(arguments.model) if arguments.model else js.toy_pair()[0]
    lengths = (arguments.tokens, 10 * arguments.tokens)

    # Past its context, full attention writes nonsense, but costs what it would on a longer one.
    full = model.with_window(None)
    full.config = dataclasses.replace(full.config, context_length=2 * lengths[1])
    models = {"window": model.with_window(arguments.window, sinks=arguments.sinks), "full": full}
    cases = {(name, n): prepare(models[name], n) for name in models for n in lengths}
    # Interleaved, so that a busy spell on the machine falls on every case alike.
    rounds = [{key: timed(case.run)[1] for key, case in cases.items()} for _ in range(REPEATS)]
    each = {(name, n): min(times[name, n] for times in rounds) / n for name, n in cases}

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, best of {REPEATS}\n")
    print("| Attention | Tokens | ms a token | Ratio | Cache, MB | Working memory, MB |")
    print("|---|---|---|---|---|---|")
    for (name, n), case in cases.items():
        ratio = each[name, n] / each[name, lengths[0]]
        memory = f"{case.cache_bytes / 1e6:.2f} | {case.peak_bytes / 1e6:.2f}"
        print(f"| {name} | {n} | {each[name, n] * 1e3:.2f} | {ratio:.2f} | {memory} |")


if __name__ == "__main__":
    main()
