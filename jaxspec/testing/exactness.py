"""Checks that a drafter and a verifier leave the target's distribution as it is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.checks import require, setting, static_int
from jaxspec.core.drafter import Drafter
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.jax_utils.rows import gather
from jaxspec.core.keys import request_keys
from jaxspec.core.limits import MAX_ROWS
from jaxspec.core.model import Block, Model, ModelOutput
from jaxspec.core.params import SamplingParams
from jaxspec.core.protocols import check_protocol
from jaxspec.core.stop import Stop
from jaxspec.core.types import IntLike, TokenIds
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.generate import decode
from jaxspec.decoding.start import init
from jaxspec.decoding.state import as_decoder
from jaxspec.drafters.model import ModelDrafter
from jaxspec.processors.penalties import Penalties
from jaxspec.testing.goodness_of_fit import (
    SMALLEST_MEAN,
    Case,
    Group,
    difference,
    enumerate_groups,
    visible_distance,
)
from jaxspec.testing.model import has_coarse_weights, has_int8_cache

_FILTERS = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "min_p": 0.05}
_GREEDY = {"greedy": {}, "greedy with penalties": {"frequency": 1.0}}
_SAMPLED = {"sampling": {}, "filters": _FILTERS, "penalties": _FILTERS | {"frequency": 1.0}}
_BIASES = (
    "two draws share a key, as a draft and its redraw may (address each with context.address or "
    "draw_keys); tree.logits is not what the drafts were sampled from; or drafts are compared by "
    "id with a draw from the target, and a mismatch is drawn again"
)
_CAUSES = {
    "greedy": "a draft passes that is not the target's argmax; the verdict's path is not the "
    "nodes of its tokens; or tree.parents or tree.max_depth does not describe the tree",
    "greedy with penalties": "stale penalty counts; each node must be judged by its own row of "
    "logits, which counts the drafts above it",
    "sampling": _BIASES,
    "filters": "drafts are drawn with another temperature or other filters than they are judged "
    f"with (give the drafter's own in tree.params); the verifier ignores params; {_BIASES}",
    "penalties": "stale penalty counts, in the verifier or in only one of the drafter's draws "
    f"and tree.logits; {_BIASES}",
}

# The test's significance level, and its chance of missing the effect that it reports. Both are
# below what `check_exactness` promises, because the far tail of Pearson's statistic is up to 50
# times that of chi-square.
LEVEL, _MISS = 3e-9, 0.003
# More groups would follow outputs further, but would lower the test's power.
_MOST_GROUPS = 1024
_FEWEST_SAMPLES = 8 * SMALLEST_MEAN
_PROMPT_LENGTH, _GREEDY_PROMPTS, _SAMPLED_LENGTH = 16, 16, 8
# Room for new tokens. All checks have the same, so that they share one compilation.
_CAPACITY = 16


def check_exactness(
    drafter: Drafter | Callable[[Model], Drafter] | None = None,
    verifier: Verifier | str = "auto",
    *,
    target: Model | None = None,
    prompt: TokenIds | None = None,
    samples: IntLike = 2**15,
    batch_size: IntLike = 1024,
    seed: IntLike = 0,
) -> dict[str, float]:
    """Generates with a drafter and a verifier, and compares the outputs with the target's own.

    Greedy outputs must be equal. Sampled ones, of up to 8 tokens, must pass a chi-square test
    against probabilities enumerated in float64: plain, with filters, and with a penalty too.
    Exact code fails less than once in a million calls.

    Args:
        drafter: A `Drafter`, or a function that makes one for the target that it is given.
            By default, a chain of three drafts sampled from a tiny model.
        verifier: A name or a `Verifier`.
        target: A float32 model. By default a tiny one, with 8 ids and hidden states of width 16.
        prompt: The ids to continue; by default, 16 random ones.
        samples: How many outputs each sampled check draws.
        batch_size: How many rows run at once.
        seed: Decides the draws.

    Returns:
        For each sampled check, the effect that it could have seen: a total variation distance,
        over its groups of outputs, at which it fails at least 99 times in 100.

    Raises:
        AssertionError: At the first check that fails, with what differs and the likely causes.
            Also if the target and the prompt leave a check nothing to compare.
    """
    target, drafter = _target_and_drafter(target, drafter)
    prompt = _as_prompt(prompt, target)
    samples = static_int("samples", samples, _FEWEST_SAMPLES)
    batch_size = static_int("batch_size", batch_size, _GREEDY_PROMPTS, MAX_ROWS)
    key = jax.random.key(static_int("seed", seed, 0, 2**32 - 1))
    sampler = _Sampler(target, drafter, verifier, key)
    subject = f"{type(drafter).__name__} with verifier {_name(verifier)}"
    uninformative: list[str] = []

    def compare(check: str, case: Case, outputs: np.ndarray, groups: list[Group]) -> None:
        if found := difference(outputs, groups, LEVEL):
            raise AssertionError(
                f"{subject} fails the check of {check}: after the prompt {[*case.prompt]}, "
                f"{found}. Likely causes: {_CAUSES[check]}."
            )

    def check_greedy(check: str, settings: dict[str, Any]) -> None:
        ends = np.linspace(len(prompt), 1, _GREEDY_PROMPTS).round().astype(int)
        cases = [Case(prompt[:end], _CAPACITY, temperature=0.0, **settings) for end in ends]
        outputs = sampler.draw([cases[row % len(cases)] for row in range(batch_size)])[0]
        groups = enumerate_groups(target, cases)
        for row, case in enumerate(cases):
            compare(check, case, outputs[row :: len(cases)], groups[case])

    def check_sampled(check: str, settings: dict[str, Any]) -> float:
        case = Case(prompt, _SAMPLED_LENGTH, **settings)
        # The first row differs, which exposes code that reads one row's settings for all.
        rows = [Case(prompt[:1], 2, temperature=0.5)] + [case] * (batch_size - 1)
        outputs = sampler.draw(rows, repeats=-(-samples // (batch_size - 1)))[:, 1:]
        floor = max(SMALLEST_MEAN / samples, 1 / _MOST_GROUPS)
        groups = enumerate_groups(target, [case], floor)[case]
        compare(check, case, outputs.reshape(-1, _CAPACITY)[:samples], groups)
        # One group tests no probability, which is enough only if one whole output is certain.
        if len(groups) == 1 and len(groups[0].prefix) < case.length:
            uninformative.append(check)
        return visible_distance(len(groups), samples, LEVEL, _MISS)

    with jax.default_matmul_precision("highest"):  # A GPU would otherwise round to TF32.
        for check, settings in _GREEDY.items():
            check_greedy(check, settings)
        effects = {check: check_sampled(check, settings) for check, settings in _SAMPLED.items()}
    if not sampler.num_accepted:
        raise AssertionError(
            f"{subject} never had a draft accepted, so the checks show nothing. Give a target and "
            "a prompt that the drafter can guess."
        )
    if uninformative:
        raise AssertionError(
            f"the check of {uninformative[0]} shows nothing, since all outputs fall in one group: "
            "the next token is nearly certain, or tokens tie at a filter's cutoff. Give another "
            "prompt, after which the target has a choice."
        )
    return effects


@dataclass
class _Sampler:
    """The code under test, and how many of its drafts have been accepted so far."""

    target: Model
    drafter: Drafter
    verifier: Verifier | str
    key: Array
    num_accepted: int = 0

    def draw(self, rows: list[Case], repeats: int = 1) -> np.ndarray:
        """New tokens `[repeats, rows, _CAPACITY]`. The repeats share one prefill, but no key."""
        prompts, lengths, *params, frequency = zip(*rows, strict=True)
        parts = {"drafter": self.drafter, "processors": [Penalties(frequency=frequency)]}
        state = init(
            self.key,
            self.target,
            [list(prompt) for prompt in prompts],
            SamplingParams(*params),
            max_new_tokens=lengths,
            stop=Stop(eos=[]),
            capacity=_CAPACITY,
            **parts,
        )
        batches = []
        for _ in range(repeats):
            self.key, key = jax.random.split(self.key)
            fresh = replace(state, keys=request_keys(key, len(rows)))
            output = decode(fresh, self.target, verifier=self.verifier, **parts).output
            self.num_accepted += int(np.asarray(output.stats.accepted_by_depth).sum())
            batches.append(output.tokens)
        return np.stack(batches)


def _target_and_drafter(
    target: Model | None, drafter: Drafter | Callable[[Model], Drafter] | None
) -> tuple[Model, Drafter]:
    if target is None:
        target, draft = tiny_pair()
        drafter = ModelDrafter(draft, length=3) if drafter is None else drafter
    check_protocol("target", target, Model)
    if has_coarse_weights(target):
        raise ValueError(
            "target must have float32 weights, or its own rounding would count as a fault; "
            "got some of 16 bits or fewer"
        )
    if has_int8_cache(target):
        raise ValueError("target must have no int8 cache, whose rounding would count as a fault")
    if callable(drafter) and not isinstance(drafter, Drafter | Model):
        drafter = drafter(target)
    if drafter is None:
        raise ValueError("drafter must be given with a target of your own; got None")
    drafter = cast(Drafter, drafter)
    as_decoder(target, drafter, ())  # Raises unless it is one.
    return target, drafter


def _as_prompt(prompt: TokenIds | None, target: Model) -> tuple[int, ...]:
    size = target.vocab_size
    if prompt is None:
        prompt = np.random.default_rng(0).integers(size, size=_PROMPT_LENGTH)
    ids = np.asarray(setting("prompt", prompt, int))
    if ids.ndim != 1 or not ids.size:
        raise ValueError(f"prompt must be one sequence of ids, not empty; got shape {ids.shape}")
    require("prompt", ids, lambda ids: (ids >= 0) & (ids < size), f"ids from 0 to {size - 1}")
    if len(ids) + _CAPACITY > (target.context_length or np.inf):
        raise ValueError(
            f"prompt must leave room for {_CAPACITY} tokens in the target's context of "
            f"{target.context_length}; got {len(ids)} ids"
        )
    return tuple(ids.tolist())


def _name(verifier: Verifier | str) -> str:
    if isinstance(verifier, str):
        return repr(verifier)
    return getattr(verifier, "__name__", type(verifier).__name__)


# The default target and draft are so small that a check can afford many thousands of sequences.
_VOCAB, _WIDTH, _CHECKSUMS = 8, 16, 61


@pytree
@dataclass(frozen=True)
class ChecksumModel:
    """Its hidden state depends on the last token, and on a checksum of every token and position.

    So a lookup can guess it fairly well, and yet a wrong node in the cache changes what follows.
    """

    by_token: Array
    by_checksum: Array
    output: Array

    vocab_size = _VOCAB
    context_length = None
    eos = ()

    def init_cache(self, batch_size: int, capacity: int) -> Array:
        return jnp.zeros(batch_size, jnp.int32)

    def forward(
        self,
        cache: Array,
        block: Block,
        pending: Array | None = None,
        *,
        layers: tuple[int, ...] = (),
    ) -> ModelOutput:
        own = (block.positions + 1) * (block.tokens + 1) % _CHECKSUMS
        terms = own if pending is None else jnp.hstack([pending, own])
        checksums = cache[:, None] + jnp.sum(block.mask * terms[:, None], axis=-1)
        hidden = self.embed(block.tokens) + self.by_checksum[checksums % _CHECKSUMS]
        return ModelOutput(hidden, own, (hidden,) * len(layers))

    def commit(self, cache: Array, pending: Array, nodes: Array, count: Array) -> Array:
        committed = jnp.arange(nodes.shape[1]) < count[:, None]
        return cache + jnp.sum(gather(pending, nodes) * committed, axis=1, dtype=cache.dtype)

    def embed(self, tokens: Array) -> Array:
        return self.by_token[tokens]

    def head(self, hidden: Array) -> Array:
        return hidden @ self.output


def tiny_pair() -> tuple[ChecksumModel, ChecksumModel]:
    """A target, and a draft that is wrong often enough for redraws to matter."""
    random = np.random.default_rng(0)

    def weights(*shape: int, scale: float = 1.0) -> Array:
        return jnp.asarray(random.normal(0, scale, shape).astype(np.float32))

    target = ChecksumModel(
        by_token=weights(_VOCAB, _WIDTH),
        by_checksum=weights(_CHECKSUMS, _WIDTH),
        output=weights(_WIDTH, _VOCAB, scale=_WIDTH**-0.5),
    )
    return target, replace(target, by_checksum=weights(_CHECKSUMS, _WIDTH))
