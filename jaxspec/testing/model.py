"""Checks a model's cached, ragged and tree passes against a full pass."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxspec.core.checks import flag, static_int
from jaxspec.core.model import Model
from jaxspec.core.types import AnyArray, FloatLike, IntLike
from jaxspec.testing.loose_sums import first_loose_sum
from jaxspec.testing.model_probe import BLOCK, ROWS, Pass, Probe, check_structure

_CHAIN = [-1, 0, 1, 2, 3]
_TREE = [-1, 0, 0, 1, 2]
# Five more nodes, hung from the first five. Node 7's path is 0, 2, 4, 5, 7.
_GRAFTED = [*_TREE, 4, 1, 5, 3, 0]
_LONGEST = 4 * BLOCK
_OTHER_SIZES = {
    "a row alone": (1, _LONGEST),
    "a larger batch": (35, _LONGEST),
    "a longer pass": (2, 150),
}

_CAUSES = {
    "full pass": "forward and head disagree with `reference` before any cache is involved",
    "causality": "a node sees later nodes of its block; attention must obey block.mask",
    "cache": "commit must store what forward returned as pending, forward must attend to it, "
    "and positions must come from block.positions",
    "single token": "a block of one node takes another route than a longer block",
    "ragged rows": "each row has its own length: commit must advance row b by count[b], "
    "attention must hide the slots past it, and positions must come from block.positions",
    "tree mask": "a node sees its siblings; attention must obey block.mask, not a causal mask",
    "tree positions": "a node's position is block.positions, not its index in the block",
    "pending nodes": "forward must attend to `pending` through the first columns of block.mask",
    "compaction": "commit must store the nodes that `nodes` names, not the first `count`",
    "capacity": "nodes past the capacity disturb the others; dynamic_update_slice shifts such a "
    "write back over earlier entries",
    **dict.fromkeys(_OTHER_SIZES, "a result follows the size of the pass that it is part of"),
}


def check_model(
    model: Model,
    reference: Callable[[Array], AnyArray] | None = None,
    *,
    tolerance: FloatLike | None = None,
    seed: IntLike = 0,
    bitwise: bool = False,
) -> dict[str, float]:
    """Runs a `Model` as decoding would, and compares every node's logits with a full pass.

    Sequences have up to 20 tokens. Use weights large enough that context changes the logits.

    Args:
        model: The model to check.
        reference: The original `fn(tokens [B, T]) -> logits [B, T, V]`, if the model adapts one.
            By default, the model's own pass over a whole sequence with an empty cache.
        tolerance: The largest error allowed, as a share of the spread (standard deviation) of the
            logits. By default 0.001, or 0.1 if any weight has 16 bits or fewer.
        seed: Decides the tokens.
        bitwise: Whether all logits must have equal bits, also in passes of other sizes, with up to
            35 rows or 150 tokens. A failure then names the line of the first sum that is not on
            the kernels. It takes no `tolerance`.

    Returns:
        The largest error of each check, in the same unit.

    Raises:
        AssertionError: At the first check that fails, naming it and the likely cause.
    """
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"tolerance must be at least 0, or None; got {tolerance}")
    if flag("bitwise", bitwise) and tolerance is not None:
        raise ValueError(f"tolerance must be None with bitwise=True; got {tolerance}")
    if reference is not None and not callable(reference):
        raise TypeError(f"reference must be a function or None; got {type(reference).__name__}")
    rng = np.random.default_rng(static_int("seed", seed, 0))
    check_structure(model, _LONGEST)
    probe = Probe(model, reference, _LONGEST)
    default = 0 if bitwise else 0.1 if has_coarse_weights(model) else 1e-3
    allowed = default if tolerance is None else tolerance
    errors: dict[str, float] = {}

    def draw(count: int = BLOCK) -> np.ndarray:
        return rng.integers(model.vocab_size, size=(ROWS, count), dtype=np.int32)

    def compare(check: str, got: np.ndarray, wanted: np.ndarray) -> None:
        by_node = _errors(got, wanted)
        errors[check] = float(by_node.max())
        if not errors[check] <= allowed:
            row, node = np.unravel_index(by_node.argmax(), by_node.shape)
            loss = f" Or it is rounding. {first_loose_sum(model)}." if bitwise else ""
            raise AssertionError(
                f"{type(model).__name__} fails the check of {check}: at row {row}, node {node}, "
                f"logits are off by {errors[check]:.3g} of their spread, and {allowed:g} is "
                f"allowed. Likely cause: {_CAUSES[check]}.{loss}"
            )

    def check_isolation(
        check: str, parents: list[int], changed: int, unaffected: list[int]
    ) -> None:
        tokens = draw()
        before = probe.forward(tokens, parents).logits
        tokens[:, changed] = (tokens[:, changed] + 1) % model.vocab_size
        compare(check, probe.forward(tokens, parents).logits[:, unaffected], before[:, unaffected])

    def check_block(
        check: str, parents: list[int], earlier: Pass | None = None, count: int = BLOCK
    ) -> Pass:
        done = probe.forward(draw(count), parents, earlier)
        compare(check, done.logits, probe.expected(done))
        return done

    check_isolation("causality", _CHAIN, 3, [0, 1, 2])
    probe.commit(check_block("full pass", _CHAIN), [[0, 1, 2, 3, 4]] * ROWS)
    chain = check_block("cache", _CHAIN)
    check_block("single token", [-1], count=1)
    probe.commit(chain, [[0, 1, 2], [], [0, 1, 2, 3, 4]])
    check_block("ragged rows", _CHAIN)
    check_isolation("tree mask", _TREE, 1, [0, 2, 4])
    tree = check_block("tree positions", _TREE)
    grafted = check_block("pending nodes", _GRAFTED, tree)
    probe.commit(grafted, [[0, 2, 4, 5, 7], [0, 1, 6], [0, 9]])
    probe.commit(check_block("compaction", _CHAIN), [[0, 1, 2, 3, 4]] * ROWS)
    # The rows now hold 18, 13 and 17 tokens, so this block overruns the first and the last.
    done = probe.forward(draw(), _CHAIN)
    fits = np.array([[len(path) <= _LONGEST for path in row] for row in done.sequences])
    wanted = probe.expected(done)
    compare("capacity", np.where(fits[..., None], done.logits, wanted), wanted)
    if bitwise:
        tokens = draw(_LONGEST)
        for check, (rows, length) in _OTHER_SIZES.items():
            larger = np.resize(tokens, (rows, _LONGEST))
            padding = min(length, model.context_length or length) - _LONGEST
            got = probe.first_logits(np.pad(larger, ((0, 0), (0, padding))))
            compare(check, got, probe.first_logits(tokens)[: len(got)])
    return errors


def _errors(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each node's largest error, over the spread of the logits; infinite for a NaN."""
    finite = wanted[np.isfinite(wanted)]
    spread = finite.std() if finite.size else 0.0
    with np.errstate(invalid="ignore"):
        gaps = np.where(got == wanted, 0, np.abs(got - wanted))
    return np.where(np.isnan(gaps), np.inf, gaps).max(axis=-1) / (spread or 1.0)


def has_coarse_weights(model: Model) -> bool:
    """Whether any floating-point weight has 16 bits or fewer."""
    dtypes = map(jnp.result_type, jax.tree.leaves(model))
    return any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in dtypes)
