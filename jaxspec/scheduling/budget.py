"""Shares the memory of a paged cache among its groups of layers and its recurrent states."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

import jax

from jaxspec.core.jax_utils.mesh import compiler_devices
from jaxspec.core.jax_utils.pytree import count_bytes
from jaxspec.core.model import Model
from jaxspec.core.sequences import Sequences
from jaxspec.core.types import PyTree
from jaxspec.decoding.state import Decoder
from jaxspec.drafters.adaptive import Adaptive
from jaxspec.models.caches.kv_cache import cache_parts
from jaxspec.models.caches.paged_cache import PagedCache
from jaxspec.scheduling.page_pool import count_pages
from jaxspec.scheduling.placement import devices_of
from jaxspec.scheduling.processes import from_each_process

_FEW_SLOTS, _MANY_SLOTS = 8, 128
_SHARE_FOR_POOL, _SHARE_FOR_SLOTS = 0.5, 0.25
"""Of the free memory, by default. Only recurrent states and drafters take any in the slots."""
_LONG_CONTEXT = 2**17
_LOGIT_BYTES_PER_ID = 3 * 64 * 4
"""Room for three float32 copies of the logits of a tree with 64 nodes."""
_POOL_OVER_SLOTS = 2
"""By default the pool grows to what the slots can hold, and as much again for idle prefixes."""
_WINDOWS_AND_STATES = 2
"""How many of each a request is given: one for the end of its prompt, and one for its own end."""


class PoolSizes(NamedTuple):
    """The pages of each group of layers, and how many recurrent states the checkpoints may keep."""

    pages: list[int]
    states: int


class Budget:
    """How many pages and states fit in `cache_bytes`, or by default in a share of the free memory.

    Attributes:
        page_bytes: For each group of layers.
        state_bytes: Of one row's recurrent states.
        widest: The pages of the longest sequence that fits.
    """

    def __init__(
        self,
        decoder: Decoder,
        blank: PagedCache,
        batch_size: int,
        cache_bytes: int | None,
        free: int | None = None,
    ) -> None:
        """`free` is the memory of each of the model's devices."""
        self._blank, self._batch_size, self._depth = blank, batch_size, decoder.max_depth
        self.page_bytes = [*map(blank.page_bytes, blank.groups)]
        self.state_bytes = _state_bytes(decoder.model)
        self._is_fixed, self._bytes = cache_bytes is not None, cache_bytes
        if cache_bytes is None and free is not None:
            devices = compiler_devices(decoder.model)
            if all(pool.shape[1] % devices == 0 for pool in blank.keys):
                free *= devices  # Each holds its own heads. Otherwise each holds the whole pool.
            self._bytes = int(_SHARE_FOR_POOL * (free - batch_size * self.state_bytes))
        self.widest = blank.most_pages(None)
        if self._bytes is not None:
            self.widest = bisect.bisect(range(1, self.widest + 1), self._bytes, key=self.bytes_for)
        if self._is_fixed and not self.widest:
            raise ValueError(
                f"cache_bytes must hold at least one page, {self.bytes_for(1)}; got {cache_bytes}"
            )

    def bytes_for(self, width: int) -> int:
        """What a sequence of `width` pages needs."""
        pages = zip(self._pages_for(width), self.page_bytes, strict=True)
        return sum(count * size for count, size in pages) + _WINDOWS_AND_STATES * self.state_bytes

    def sizes(self, width: int) -> PoolSizes:
        """For sequences of up to `width` pages, of which any one fits."""
        requests, total = _POOL_OVER_SLOTS * self._batch_size, self._bytes
        full = width * self.page_bytes[0]
        bounded = self.bytes_for(width) - full  # A request's windows and states.
        share = requests * bounded
        if total is not None and bounded:
            # Short requests need as much of those as long ones, so they get up to half in any case.
            least = min(self._batch_size * bounded, total // 2, total - full)
            fair = max(total * bounded // (full + bounded), least)
            share = fair if self._is_fixed else min(share, fair)
        pages = [share * count // bounded for count in self._pages_for(width)[1:]]
        states = share * _WINDOWS_AND_STATES // bounded if self.state_bytes else 0
        if not full:  # Pages of no layers cost nothing, and still index the prefixes.
            first = max(requests, *pages, states) * width
        elif total is None:
            first = requests * width
        else:
            first = (total - share) // self.page_bytes[0]
            first = first if self._is_fixed else min(first, requests * width)
        limits = map(self._blank.most_pages, self._blank.groups)
        return PoolSizes([*map(min, [first, *pages], limits)], states)

    def _pages_for(self, width: int) -> list[int]:
        size = self._blank.page_size
        most = [
            count_pages(window.sinks, size)
            + _WINDOWS_AND_STATES * (count_pages(window.recent, size) + 1)
            + count_pages(self._depth, size)
            for window in filter(None, self._blank.groups)
        ]
        return [width, *(min(width, each) for each in most)]


def default_batch_size(decoder: Decoder, blank: PagedCache | None) -> int:
    """Many slots where the kernel reads pages, since there an empty one takes next to no time."""
    # A drafter of fixed length pays only in a small batch.
    suits_many = decoder.drafter is None or isinstance(decoder.drafter, Adaptive)
    if blank is None or not (suits_many and blank.is_on_kernels(decoder.backend)):
        return _FEW_SLOTS
    free = free_bytes(devices_of(decoder.model))
    slot_bytes = _state_bytes(decoder.model) + _drafting_bytes(decoder)
    if free is None or not slot_bytes:
        return _MANY_SLOTS
    return min(max(int(_SHARE_FOR_SLOTS * free) // slot_bytes, _FEW_SLOTS), _MANY_SLOTS)


def free_bytes(devices: Iterable[PyTree]) -> int | None:
    """On the fullest of `devices`, in any process; None if they do not tell, as a CPU does not."""
    devices = [*devices]
    own = [x.memory_stats() or {} for x in devices if x.process_index == jax.process_index()]
    # Without preallocation, the allocator `cuda_async` gives its limit as 0.
    free = [each["bytes_limit"] - each["bytes_in_use"] for each in own if each.get("bytes_limit")]
    return min((x for each in from_each_process(devices, free) for x in each), default=None)


def _state_bytes(model: Model) -> int:
    """Of one row's recurrent states."""
    _, states = cache_parts(jax.eval_shape(lambda: model.init_cache(1, 1)))
    return count_bytes(states)


def _drafting_bytes(decoder: Decoder) -> int:
    """Of one row's drafter state, if its request fills the context, and of its drafts' logits."""
    if (drafter := decoder.drafter) is None:
        return 0
    model, length = decoder.model, decoder.model.context_length or _LONG_CONTEXT
    state = jax.eval_shape(lambda model: drafter.init(model, Sequences.start([[0]], length)), model)
    return count_bytes(state) + _LOGIT_BYTES_PER_ID * model.vocab_size
