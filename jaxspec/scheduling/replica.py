"""One replica of a model on a slice of a mesh, and the thread that runs it."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax
from jax.sharding import Mesh

from jaxspec.core.jax_utils.modes import jit_is_disabled
from jaxspec.core.limits import MAX_TOKENS
from jaxspec.core.types import PyTree
from jaxspec.scheduling.dispatcher import Dispatcher
from jaxspec.scheduling.jobs import Job

T = TypeVar("T")


class Replica(Dispatcher):
    """A dispatcher that runs in turns. It leaves no call in flight, and reads no clock."""

    @property
    def has_begun(self) -> bool:
        """Whether any unfinished job has drawn a token."""
        return any(job.has_begun for job in self.batch.in_slots) or self._next_has_begun

    def run_rounds(self, rounds: int, is_alone: bool, only_begun: bool) -> None:
        """Runs a turn of up to `rounds` rounds."""
        with self._changing():
            if not is_alone:  # If it stopped for a finished row, it would only wait for the others.
                self._stride = MAX_TOKENS
            while rounds > 0 and (self.has_begun if only_begun else self.unfinished):
                rounds -= self._launch(rounds, only_begun)
                self._collect()

    def drop_caches(self) -> None:
        """Preempts every job, and frees the pool."""
        with self._changing():
            self._drop_caches()

    def reset(self, jobs: Iterable[Job], num_requests: int) -> None:
        """Starts again, with these jobs and no others."""
        self._is_consistent = False
        self.unfinished, self.num_requests = {job.id: job for job in jobs}, num_requests
        self.finished.clear()
        self.recover()


class SliceThread:
    """Runs calls in order, on a slice, and under the JAX settings of whoever submits them."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self._executor = mesh, ThreadPoolExecutor(1)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        scopes = [setting(setting.value) for setting in _jax_settings()]
        scopes.append(jax.disable_jit(jit_is_disabled()))

        def run() -> T:
            with jax.set_mesh(self.mesh), contextlib.ExitStack() as stack:
                for scope in scopes:
                    stack.enter_context(scope)
                return call()

        return self._executor.submit(run)


@functools.cache
def _jax_settings() -> list[PyTree]:
    """Those that hold for one thread, as in `with jax.default_matmul_precision(...)`."""
    return [each for each in vars(jax).values() if isinstance(each, type(jax.debug_nans))]
