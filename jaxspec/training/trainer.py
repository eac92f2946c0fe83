"""The one training loop: AdamW on a source of batches and a loss, on a mesh, with resuming."""

import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from jaxspec.checkpoints.weights import fill_weights, named_weights
from jaxspec.core.jax_utils.mesh import jit_on_mesh
from jaxspec.core.jax_utils.modes import standard_promotion
from jaxspec.core.progress import progress_bar
from jaxspec.core.types import AnyArray, PathLike, PyTree
from jaxspec.models.drafting.block import BlockNetwork
from jaxspec.models.network.sharding import check_mesh
from jaxspec.training.resuming import RunInputs, StoredRun

Student = TypeVar("Student")
"""The network that is trained."""

_STEPS_PER_LOSS_CHECK = 10  # Reading the loss waits for the device.
_STEPS_PER_CHECKPOINT = 100


class TrainingBatch(NamedTuple):
    """What one update learns from.

    Attributes:
        tokens: `[B, T]`.
        mask: `[B, T]`: where the distribution after a token is in the loss.
        hidden: `[B, T, D]`: the target's hidden states, if they were computed beforehand.
        key: The two words of a Threefry key, for a loss that draws at random.
    """

    tokens: AnyArray
    mask: AnyArray
    hidden: AnyArray | None = None
    key: AnyArray | None = None


@runtime_checkable
class Objective(Protocol):
    """What training minimises. It is static under `jit`, so it must be hashable."""

    @property
    def weight_decay(self) -> float: ...

    def loss(self, student: PyTree, target: PyTree, batch: TrainingBatch) -> Array: ...


def cosine_schedule(peak: float, steps: int) -> optax.Schedule:
    """A linear warm-up over the first twentieth of the steps, and then a cosine decay."""
    warmup, last = steps // 20, max(steps - 1, 1)
    return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, last, 0.02 * peak)


class Trainer:
    """Runs the loop. Its arguments are those of `train_eagle`, and are checked at once."""

    def __init__(
        self,
        mesh: Mesh | None = None,
        mesh_axis: str = "data",
        checkpoint: PathLike | None = None,
        progress: bool | None = None,
    ) -> None:
        if mesh is not None:
            check_mesh(mesh, mesh_axis)
        self.mesh, self.mesh_axis, self.progress = mesh, mesh_axis, progress
        self.folder = None if checkpoint is None else Path(checkpoint).expanduser()
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()  # Raises if it cannot be written.

    def batch_size(self, rows: int) -> int:
        """`rows`, or 1 if that is 0, rounded up to a multiple of the devices that share a batch."""
        devices = 1 if self.mesh is None else self.mesh.shape[self.mesh_axis]
        return -(-max(rows, 1) // devices) * devices

    def shard(self, batch: TrainingBatch) -> TrainingBatch:
        """`batch`, with its rows split over the mesh."""
        if self.mesh is None:
            return batch
        by_rows = NamedSharding(self.mesh, PartitionSpec(self.mesh_axis))
        return jax.device_put(batch._replace(key=None), by_rows)._replace(key=batch.key)

    @standard_promotion
    def fit(
        self,
        student: Student,
        objective: Objective,
        target: PyTree,
        batches: Callable[[int], Iterator[TrainingBatch]],
        *,
        steps: int,
        learning_rate: float,
        inputs: Callable[[], RunInputs],
        schedule: Callable[[float, int], optax.Schedule] = cosine_schedule,
    ) -> Student:
        """A copy of `student` after `steps` updates.

        Args:
            target: The frozen model that the loss reads, or None.
            batches: Takes the number of steps that are done, and gives the batches of the rest.
            learning_rate: The peak. A stored run goes on at the rate that it recorded.
            inputs: Describes all that decides the result. It is called only if the run is stored.
            schedule: Makes the rate of each step from the peak and `steps`.
        """
        done, state = 0, _start(student)
        stored = self.folder and StoredRun(self.folder, inputs())
        if stored and stored.exists():
            done, learning_rate, state = stored.restore(state)
        replicated = self.mesh and NamedSharding(self.mesh, PartitionSpec())
        student, (weights, optimizer) = jax.device_put((student, state), replicated)

        rate_at, remaining = schedule(learning_rate, steps), batches(done)
        bar = progress_bar(self.progress)(desc="Training", total=steps, initial=done, unit="step")
        with bar:
            for step, batch in zip(range(done + 1, steps + 1), remaining, strict=False):
                # Computed out here, so that a longer run or another rate does not recompile.
                rate = jnp.asarray(rate_at(step - 1), jnp.float32)
                weights, optimizer, loss = _update(
                    objective, student, weights, optimizer, target, self.shard(batch), rate
                )
                if step % _STEPS_PER_LOSS_CHECK == 0 or step == steps:
                    _check_loss(loss, step, learning_rate)
                    bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                if stored and (step % _STEPS_PER_CHECKPOINT == 0 or step == steps):
                    stored.store(step, learning_rate, (weights, optimizer))
                bar.update()
        return _finish(student, weights)


def initial_state(student: PyTree) -> tuple[dict[str, Array], optax.OptState]:
    """Float32 copies of the weights that learn, by name, and AdamW's state for them."""
    frozen = ("vocabulary.embedding", "vocabulary.columns")
    if isinstance(student, BlockNetwork):
        frozen += ("vocabulary.head", "context.")
    named = named_weights(student).items()
    weights = {name: jnp.float32(each) for name, each in named if not name.startswith(frozen)}
    return weights, _adamw(0.0, 0.0).init(weights)


def with_weights(student: Student, weights: dict[str, Array]) -> Student:
    """A copy of `student` with these `weights`, each in the dtype of the one that it replaces."""
    latest = named_weights(student) | weights
    student = fill_weights(student, lambda name, old: latest[name].astype(old.dtype))
    if isinstance(student, BlockNetwork):
        student.copy_context()
    return student


def update(
    objective: Objective,
    student: PyTree,
    weights: dict[str, Array],
    optimizer: PyTree,
    target: PyTree,
    batch: TrainingBatch,
    rate: float | Array,
) -> tuple[PyTree, PyTree, Array]:
    """One step of AdamW: the new weights, the new state of the optimizer, and the loss."""

    def loss(weights: dict[str, Array]) -> Array:
        return objective.loss(with_weights(student, weights), target, batch)

    value, gradients = jax.value_and_grad(loss)(weights)
    updates, optimizer = _adamw(rate, objective.weight_decay).update(gradients, optimizer, weights)
    return optax.apply_updates(weights, updates), optimizer, value


_start = jit_on_mesh(["student"])(initial_state)
_update = jit_on_mesh(["weights"], static_argnames="objective", donate_argnames="optimizer")(update)
_finish = jit_on_mesh(["weights"])(with_weights)


def _adamw(rate: float | Array, weight_decay: float) -> optax.GradientTransformation:
    """AdamW on clipped gradients. Only matrices decay."""
    matrices = functools.partial(jax.tree.map, lambda weight: weight.ndim == 2)
    adamw = optax.adamw(rate, b2=0.95, weight_decay=weight_decay, mask=matrices)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw)


def _check_loss(loss: Array, step: int, learning_rate: float) -> None:
    if not math.isfinite(loss):
        raise ValueError(
            f"the loss is {loss} by step {step}: learning_rate ({learning_rate}) is too high, or "
            "the target's hidden states are not finite"
        )
