"""The optional members, or hooks, of processors, drafters and models, and how they are found.

`check_protocol` checks an argument's required members. `implements` is the only test for a hook.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Protocol, TypeGuard, TypeVar

import jax
from jaxtyping import Array, Float, Int

from jaxspec.core.params import SamplingParams
from jaxspec.core.sequences import Sequences
from jaxspec.core.stop import Stop
from jaxspec.core.tree import DraftTree
from jaxspec.core.types import PyTree

T = TypeVar("T")

# For each hook marked by `_restates_methods`, the methods that it does not depend on.
_INDEPENDENT_OF: dict[type, frozenset[str]] = {}


def check_protocol(name: str, value: object, protocol: type) -> None:
    """Raises TypeError unless `value` is a pytree with every member of `protocol`."""
    kind = type(value).__name__
    if missing := [member for member in _members(protocol) if not hasattr(value, member)]:
        raise TypeError(
            f"{name} must be a {protocol.__name__}; got {kind}, which lacks {', '.join(missing)}"
        )
    if jax.tree_util.all_leaves([value]):
        raise TypeError(
            f"{name} must be a pytree, so that jit can take it; got {kind}. Make it a frozen "
            "dataclass and decorate it with jax.tree_util.register_dataclass"
        )


def implements(value: object, hook: type[T]) -> TypeGuard[T]:
    """Whether `value` has the member that the protocol `hook` declares, in the declared form.

    An attribute must not be None or a method. A method must take the declared arguments, and use
    the declared names for those after the `/`. So an unrelated member of the same name is no hook.

    Hooks are inherited. But one that restates what other methods do, such as a fast path, does not
    count for a subclass that overrides those methods and not the hook.
    """
    (name,) = _members(hook)
    member, declared = getattr(value, name, None), vars(hook)[name]
    if isinstance(declared, property):
        return member is not None and not callable(member)
    if not callable(member) or not _takes_arguments_of(member, declared):
        return False
    return hook not in _INDEPENDENT_OF or _overridden(type(value), name) <= _INDEPENDENT_OF[hook]


@functools.cache
def _members(protocol: type) -> list[str]:
    return [member for member in vars(protocol) if not member.startswith("_")]


def _takes_arguments_of(method: Callable[..., object], declared: Callable[..., object]) -> bool:
    _, *parameters = inspect.signature(declared).parameters.values()
    named = {each.name: each for each in parameters if each.kind != each.POSITIONAL_ONLY}
    try:
        call = inspect.signature(method).bind(*parameters[: len(parameters) - len(named)], **named)
    except TypeError:
        return False
    return named.keys() <= call.arguments.keys()


def _overridden(cls: type, member: str) -> set[str]:
    """The methods that `cls` has overridden since the base class from which it gets `member`."""
    names: set[str] = set()
    for base in cls.__mro__:
        if member in vars(base):
            inherited = {name for name in names if inspect.isroutine(getattr(base, name, None))}
            return {name for name in inherited if not name.startswith("__")}
        names |= vars(base).keys()
    return set()  # The instance itself holds `member`.


def _restates_methods(*, apart_from: tuple[str, ...]) -> Callable[[type[T]], type[T]]:
    """Marks a hook that goes stale when a subclass overrides any other method, a helper too."""

    def mark(hook: type[T]) -> type[T]:
        _INDEPENDENT_OF[hook] = frozenset(apart_from)
        return hook

    return mark


class TakesKeys(Protocol):
    """A processor that draws random numbers."""

    def init(self, sequences: Sequences, stop: Stop, vocab_size: int, /, keys: Array) -> PyTree:
        """`Processor.init`, given each row's request key: `[B]`, the same in every turn."""
        ...


class ChecksVocabulary(Protocol):
    """A processor whose settings name token ids."""

    def check(self, vocab_size: int) -> None:
        """Raises for bad settings. It is called before `jit` turns them into tracers."""
        ...


@_restates_methods(apart_from=("init", "check", "apply", "apply_to_tree", "amend_drafts"))
class AdvancesThrough(Protocol):
    """A processor with a fast path for several tokens."""

    def advance_through(self, state: PyTree, tokens: Int[Array, "B M"], /) -> PyTree:
        """What `advance` gives after each of `tokens` in turn, skipping those below 0."""
        ...


@_restates_methods(apart_from=("init", "check", "amend_drafts"))
class AppliesToTree(Protocol):
    """A processor with a fast path for a whole tree of drafts."""

    def apply_to_tree(
        self,
        state: PyTree,
        drafts: Int[Array, "B N K"],
        logits: Float[Array, "B N V"],
        params: SamplingParams,
        /,
    ) -> tuple[Float[Array, "B N V"], SamplingParams]:
        """What `apply` gives at each node. `drafts[b, n]` are its tokens since `state`, then -1."""
        ...


@_restates_methods(apart_from=("init", "check", "apply_to_tree"))
class AmendsDrafts(Protocol):
    """A processor that sometimes knows the next token, and tells drafters."""

    def amend_drafts(self, state: PyTree, drafts: Int[Array, "B N K"], /) -> Int[Array, "B N K"]:
        """Paths of drafts that follow `state`, with better tokens where it has any, also for a -1.

        Each token may depend only on itself and those before it.
        """
        ...


class UnbansEos(Protocol):
    """A processor that can leave EOS as the only token, which other processors must not ban."""

    def unban_eos(
        self, state: PyTree, drafts: Int[Array, "B N K"], logits: Float[Array, "B N V"], /
    ) -> Float[Array, "B N V"]:
        """The `logits` that all processors made, with EOS possible again where a row must end."""
        ...


class Precedes(Protocol):
    """A processor that lifts bans, but must leave those of certain others in place."""

    def precedes(self, other: object, /) -> bool:
        """Whether it runs before the processor `other`, even if it is listed after it."""
        ...


class ReadsLayers(Protocol):
    """A drafter that reads the target's inner hidden states."""

    @property
    def target_layers(self) -> tuple[int, ...]:
        """The layers whose outputs it gets in `TargetPass.layers`."""
        ...


class ReadsPromptStates(Protocol):
    """A drafter that says whether the target must run a cached prefix again for it."""

    @property
    def reads_prompt_states(self) -> bool:
        """False if `prefill` needs the target's hidden states only at the last token it gets."""
        ...


class Shortens(Protocol):
    """A drafter that `Adaptive` can run at several lengths."""

    def shortened(self: T, length: int, /) -> T:
        """A copy whose `max_depth` is `length`, and which runs on the same state."""
        ...


class HasConfidences(Protocol):
    """A drafter that tells `Adaptive` how likely its drafts are to be accepted."""

    def confidences(self, tree: DraftTree, /) -> Float[Array, "B K"] | None:
        """For a tree that it proposed, each depth's chance if those before it are accepted."""
        ...


class HasMaxLength(Protocol):
    """A drafter whose `length` has a limit of its own."""

    @property
    def max_length(self) -> int:
        """The greatest `length` that `tune` and the command line may give it."""
        ...


class SupportsPages(Protocol):
    """A model whose cache a `Scheduler` may keep in pages."""

    @property
    def supports_pages(self) -> bool:
        """True if its cache is a `KVCache` whose keys and values only `tree_attention` reads."""
        ...


@_restates_methods(apart_from=("init_cache",))
class ListsInexactParts(Protocol):
    """A model that `backend_info` can report as bit-exact."""

    def inexact_parts(self) -> tuple[str, ...]:
        """In words, the sums that it leaves to XLA, whose order may vary. Empty if it has none."""
        ...
