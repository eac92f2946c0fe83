"""What changes as a batch is decoded, and what stays the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ParamSpec, TypeVar, Unpack

import jax
from jaxtyping import Array, Bool

from jaxspec.core.drafter import Drafter, check_drafter
from jaxspec.core.jax_utils.flattened import flattened
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.modes import JitOptions
from jaxspec.core.jax_utils.pytree import pytree
from jaxspec.core.model import Model
from jaxspec.core.params import SamplingParams
from jaxspec.core.processor import ProcessorChain, ProcessorLike, as_processors
from jaxspec.core.protocols import check_protocol
from jaxspec.core.stop import Stop
from jaxspec.core.types import Backend, PyTree
from jaxspec.core.verifier import Verifier
from jaxspec.decoding.draft_length import Length, LengthController, length_controller
from jaxspec.decoding.output import Generation
from jaxspec.ops.backend import backend_scope, check_backend, choose_backend
from jaxspec.speculation.verifiers import RULES, VERIFIERS

P = ParamSpec("P")
T = TypeVar("T")


@pytree
@dataclass(frozen=True)
class DecodingState:
    """A batch between two rounds. Every leaf has the batch as its first axis.

    Attributes:
        output: The sequences so far.
        keys: Each row's request key.
        params: Each row's sampling parameters.
        stop: Each row's EOS ids and stop words.
        cache: The target's cache, which holds all of a row's tokens but the last.
        drafter_state: None without a drafter.
        processor_states: One for each processor, after the row's last token.
    """

    output: Generation
    keys: Array
    params: SamplingParams
    stop: Stop
    cache: PyTree
    drafter_state: PyTree
    processor_states: tuple[PyTree, ...]
    _kinds: tuple[str, ...] = field(repr=False, metadata={"static": True})


@pytree
@dataclass(frozen=True)
class Decoder:
    """The model, drafter, processors and verifier of a call, checked and as one pytree.

    Attributes:
        verifier: A name in `RULES`, or None if `custom_verifier` is given.
    """

    model: Model
    drafter: Drafter | None
    processors: ProcessorChain
    custom_verifier: PyTree
    verifier: str | None = field(metadata={"static": True})
    backend: str = field(metadata={"static": True})

    @property
    def max_depth(self) -> int:
        """The most drafts that a round can accept."""
        return 0 if self.drafter is None else self.drafter.max_depth

    @property
    def controller(self) -> LengthController:
        """What chooses each round's draft length."""
        return length_controller(self.drafter)

    @property
    def kinds(self) -> tuple[str, ...]:
        """The class names of the parts that keep a state: any drafter, then the processors."""
        processors = self.processors.processors
        return *self.controller.names, *(type(each).__name__ for each in processors)

    def held(self) -> "Decoder":
        """A copy whose model is flattened once, and not by each of many calls of `jit`."""
        return replace(self, model=flattened(self.model))

    def at_length(self, length: Length) -> "Decoder":
        """The decoder of a round at one of the controller's lengths."""
        if length.drafter is self.drafter:
            return self
        fixed = replace(self, drafter=length.drafter)
        # Without drafts, every verifier that has a name is a plain draw.
        return fixed if fixed.max_depth else replace(fixed, verifier=self.verifier and "match")

    def prepared(
        self, state: DecodingState, rows: Bool[Array, " B"], choice: Array
    ) -> DecodingState:
        """`state`, with `rows` ready for rounds at the length that the controller chose."""
        with backend_scope(self.backend):
            own = self.controller.prepare(
                state.drafter_state, self.model, state.output, rows, choice
            )
        return replace(state, drafter_state=own)


def jit_with_state(
    function: Callable[P, T], like: str = "state", **options: Unpack[JitOptions]
) -> Callable[P, T]:
    """`jax.jit`, for a function that returns a state, which is split as the argument `like` is."""
    # These stay on automatic axes: in any layout but XLA's own, each call would move them.
    wide = ("cache", "drafter_state", "processor_states", "logits")
    return jit_on_mesh([like], opaque=wide, **options)(function)


def as_decoder(
    model: Model,
    drafter: Drafter | None,
    processors: Sequence[ProcessorLike] | ProcessorChain,
    verifier: Verifier | str = "auto",
    backend: Backend = "auto",
) -> Decoder:
    """The arguments of those names, checked."""
    check_protocol("model", model, Model)
    if drafter is not None:
        check_drafter(drafter)
    if not isinstance(backend, str):
        raise TypeError(f"backend must be 'auto', 'xla' or 'pallas'; got {backend!r}")
    check_available(backend)
    chain = as_processors(processors, model.vocab_size)
    name = next((name for name, known in VERIFIERS.items() if verifier is known), verifier)
    if isinstance(name, str) and name in RULES:
        name = length_controller(drafter).default_verifier if name == "auto" else name
        return Decoder(model, drafter, chain, None, "match" if drafter is None else name, backend)
    if not callable(verifier):
        error = ValueError if isinstance(verifier, str) else TypeError
        names = ", ".join(map(repr, RULES))
        raise error(f"verifier must be a function or one of {names}; got {verifier!r}")
    if jax.tree_util.all_leaves([verifier]):
        verifier = jax.tree_util.Partial(verifier)
    return Decoder(model, drafter, chain, verifier, None, backend)


def check_available(backend: Backend) -> None:
    """Raises for an unknown backend, and for `"pallas"` where the kernels cannot run."""
    check_backend(backend)
    if backend == "pallas":
        choose_backend(backend)


def check_state(state: DecodingState, decoder: Decoder) -> None:
    """Raises unless `state` was made for a drafter and processors like the decoder's."""
    if not isinstance(state, DecodingState):
        raise TypeError(f"state must be a DecodingState, from init; got {type(state).__name__}")
    made_for, given = len(state.processor_states), len(decoder.processors.processors)
    if made_for != given:
        raise ValueError(f"processors must be the {made_for} that init was given; got {given}")
    depth = state.output.stats.reached_by_depth.shape[-1]
    if depth != decoder.max_depth:
        made_for = f"the one that init was given, of max_depth {depth}" if depth else "None"
        given = "None" if decoder.drafter is None else f"one of max_depth {decoder.max_depth}"
        raise ValueError(f"drafter must be {made_for}; got {given}")
    if state._kinds != decoder.kinds:
        raise ValueError(
            f"drafter and processors must be those that init was given, {[*state._kinds]}; "
            f"got {[*decoder.kinds]}"
        )
