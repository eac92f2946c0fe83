"""Beam search: its arguments, and the loop around `beam_step`."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.core.checks import require, setting, static_int
from jaxspec.core.jax_utils.mesh import jit_on_mesh, vary, varying_axes
from jaxspec.core.model import Model
from jaxspec.core.processor import Processor, as_processors
from jaxspec.core.protocols import check_protocol
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop, as_stop
from jaxspec.core.types import Backend, IntLike, PerRow, PerRowInt, Prompts
from jaxspec.decoding.beam_results import Beams, first_ranks
from jaxspec.decoding.beam_step import BeamSearch, advance, start
from jaxspec.decoding.prefill import as_chunk_size, prefill
from jaxspec.decoding.state import check_available
from jaxspec.ops.backend import backend_scope
from jaxspec.processors.top_p_decay import TopPDecay

MAX_BEAMS = 1024


def beam_search(
    model: Model,
    prompts: Prompts,
    *,
    num_beams: IntLike = 4,
    max_new_tokens: PerRowInt,
    length_penalty: PerRow = 1.0,
    diversity: PerRow = 0.0,
    early_stopping: bool | Literal["never"] = False,
    num_results: IntLike | None = None,
    processors: Sequence[Processor] = (),
    stop: Stop | None = None,
    capacity: IntLike | None = None,
    prompt_capacity: IntLike | None = None,
    prefill_chunk_size: IntLike | None = None,
    backend: Backend = "auto",
) -> Beams:
    """Searches for the likeliest continuations of each prompt, in one jitted loop.

    A prompt's beams share its cache, and reordering them moves indices, never keys and values.

    Args:
        model: Any `Model`.
        prompts: As in `generate`.
        num_beams: How many continuations stay live, and how many finished ones are held. Static.
        max_new_tokens: A scalar or `[B]`.
        length_penalty: A scalar or `[B]`. A hypothesis scores its log-prob over its length to this
            power, so larger values favour longer ones.
        diversity: A scalar or `[B]`. Candidates are ranked with this much added for each place
            that their beam stands below the best. It never enters a score.
        early_stopping: When a row that holds `num_beams` hypotheses stops. `True`: at once.
            `False`: when no live beam would beat the worst of them at its present length.
            `"never"`: when none could at any length.
        num_results: How many hypotheses to return; `num_beams` by default.
        processors: A list of `Processor`s. They act on log-probs, which are not renormalised.
            A search does not sample, so a row is not `ok` if one changes the `SamplingParams`.
        stop: A `Stop`; by default, the model's EOS ids.
        capacity: As in `generate`.
        prompt_capacity: As in `generate`.
        prefill_chunk_size: As in `generate`.
        backend: `"xla"` keeps the model's attention and cache off the kernels.
    """
    check_protocol("model", model, Model)
    check_available(backend)
    chain = as_processors(processors, model.vocab_size)
    if any(isinstance(each, TopPDecay) for each in chain.processors):
        raise ValueError("processors must edit logits, as beam_search has no top_p; got TopPDecay")
    num_beams = static_int("num_beams", num_beams, 1, MAX_BEAMS)
    num_results = num_beams if num_results is None else num_results
    num_results = static_int("num_results", num_results, 1, num_beams)
    if not isinstance(early_stopping, bool | str) or early_stopping not in (True, False, "never"):
        raise ValueError(f'early_stopping must be True, False or "never"; got {early_stopping!r}')
    penalty = setting("length_penalty", length_penalty, float)
    require("length_penalty", penalty, np.isfinite, "finite")
    bonus = setting("diversity", diversity, float)
    require("diversity", bonus, lambda rate: (rate >= 0) & (rate < np.inf), "finite and >= 0")
    sequences = Sequences.start(
        prompts,
        max_new_tokens,
        capacity=capacity,
        prompt_capacity=prompt_capacity,
        vocab_size=model.vocab_size,
        context_length=model.context_length,
    )
    search = BeamSearch(
        model=model,
        processors=chain,
        sequences=sequences,
        stop=as_stop(stop, model.eos, model.vocab_size).broadcast(len(sequences.tokens)),
        length_penalty=penalty,
        diversity=bonus,
        stops_when_full=early_stopping is True,
        bounds_at_max_length=early_stopping == "never",
        num_beams=num_beams,
    )
    chunk_size = as_chunk_size(prefill_chunk_size)
    with backend_scope(backend):
        return _run(search, num_results, chunk_size)


@jit_on_mesh(["search.sequences"], static_argnames=("num_results", "chunk_size"))
def _run(search: BeamSearch, num_results: int, chunk_size: int) -> Beams:
    search = search.by_row()
    cache, _ = prefill(search.model, search.sequences, None, chunk_size)
    step = functools.partial(advance, search, cache)
    first = vary(start(search, cache), varying_axes(search.sequences))
    found = jax.lax.while_loop(lambda state: state.running.any(), step, first).found
    found = replace(found, ok=found.ok & (found.scores[:, 0] > -jnp.inf))
    return first_ranks(found, num_results)
