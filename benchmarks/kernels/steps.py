"""The JAX contenders: jaxspec, the usual XLA recipes, and one read of the logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxspec as js
from benchmarks.kernels.cases import DRAFT_LENGTH, LIMIT, NO_FILTER, TOP_K_TOP_P, TOP_P, TREE, Case
from benchmarks.kernels.inputs import Inputs

Step = Callable[[Inputs, js.SamplingParams], object]


def _chain(x: Inputs) -> js.DraftTree:
    assert x.tokens is not None
    return js.DraftTree.chain(x.tokens[:, 0], x.tokens, logits=x.draft_logits)


def _tree(x: Inputs) -> js.DraftTree:
    assert x.tokens is not None
    parents, sizes = (
        jnp.tile(jnp.array(TREE), (len(x.tokens), 1)),
        jnp.full(len(x.tokens), len(TREE)),
    )
    return js.DraftTree(x.tokens, parents, sizes, DRAFT_LENGTH, x.draft_logits)


def _steps(backend: str) -> dict[str, Callable[..., object]]:
    return {
        "sample": lambda x, p: js.sample(x.key, x.logits, p, backend=backend),
        "logprobs": lambda x, p: js.sample(x.key, x.logits, p, logprobs=True, backend=backend),
        "score": lambda x, p: js.token_logprobs(x.logits, x.tokens, p, backend=backend),
        "mask": lambda x, p: js.mask_logits(x.logits, p, backend=backend),
        "candidates": lambda x, p: js.sorted_candidates(x.logits, p, LIMIT, backend=backend),
        "accept": lambda x, p: js.accept_drafts(
            x.key, x.logits, x.tokens, x.draft_logits, p, backend=backend
        ),
        "block": lambda x, p: js.verify_block(x.key, _chain(x), x.logits, p, backend=backend),
        "match": lambda x, p: js.verify_match(x.key, _tree(x), x.logits, p, backend=backend),
        "tree": lambda x, p: js.verify_rejection(x.key, _tree(x), x.logits, p, backend=backend),
    }


JAXSPEC: dict[str, Step] = _steps("auto")
TWINS: dict[str, Step] = _steps("xla")


def recipes(case: Case) -> dict[str, Step]:
    if case.step == "candidates":
        return {"lax.top_k": top_k}
    by_name: dict[str, dict[str, Step]] = {
        TOP_P.name: {"sort": top_p_by_sorting, "bisection": top_p_by_bisection},
        TOP_K_TOP_P.name: {"lax.top_k": top_k_top_p},
        NO_FILTER.name: {"categorical": categorical},
    }
    return by_name.get(case.name, {})


def reads(case: Case) -> dict[str, Step]:
    """The faster of these two stands for one read."""
    return {} if case.has_tokens else {"XLA max": read_by_xla, "Mosaic GPU": read_by_kernel}


def read_by_xla(x: Inputs, _: js.SamplingParams) -> Array:
    return jnp.max(x.logits, axis=-1)


def read_by_kernel(x: Inputs, params: js.SamplingParams) -> object:
    from pallas_kernels.logits.sources import Filters, Source
    from pallas_kernels.logits.summary import summarise

    source = Source(x.logits, Filters(**vars(params)))
    return summarise([source], vocab_size=x.logits.shape[-1], details=False)


def categorical(x: Inputs, params: js.SamplingParams) -> Array:
    return jax.random.categorical(x.key, _tempered(x.logits, params))


def top_k(x: Inputs, _: js.SamplingParams) -> object:
    return lax.top_k(x.logits, LIMIT)


def top_p_by_sorting(x: Inputs, params: js.SamplingParams) -> Array:
    logits = _tempered(x.logits, params)
    ranked = _tempered(-jnp.sort(-x.logits), params)
    least = jnp.min(jnp.where(_nucleus(ranked, params), ranked, jnp.inf), -1, keepdims=True)
    return jax.random.categorical(x.key, jnp.where(logits >= least, logits, -jnp.inf))


def top_p_by_bisection(x: Inputs, params: js.SamplingParams) -> Array:
    logits = _tempered(x.logits, params)
    probs = jax.nn.softmax(logits)

    def halve(_: int, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        enough = jnp.sum(jnp.where(probs >= middle[:, None], probs, 0), -1) >= params.top_p
        return jnp.where(enough, middle, low), jnp.where(enough, high, middle)

    least, _ = lax.fori_loop(0, 30, halve, (jnp.zeros(len(probs)), probs.max(-1)))
    return jax.random.categorical(x.key, jnp.where(probs >= least[:, None], logits, -jnp.inf))


def top_k_top_p(x: Inputs, params: js.SamplingParams) -> Array:
    ranked, ids = lax.top_k(x.logits, TOP_K_TOP_P.top_k)
    ranked = _tempered(ranked, params)
    rank = jax.random.categorical(x.key, jnp.where(_nucleus(ranked, params), ranked, -jnp.inf))
    return jnp.take_along_axis(ids, rank[:, None], axis=-1)


def _tempered(logits: Array, params: js.SamplingParams) -> Array:
    return logits.astype(jnp.float32) / params.temperature[:, None]


def _nucleus(ranked: Array, params: js.SamplingParams) -> Array:
    probs = jax.nn.softmax(ranked)
    return jnp.cumsum(probs, -1) - probs < params.top_p[:, None]
