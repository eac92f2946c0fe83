"""Checks a model's cached, ragged and tree passes against a full pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jaxtyping import Array

from jaxspec.core.checks import flag, static_int
from jaxspec.core.model import Model, causal_inputs
from jaxspec.core.types import AnyArray, FloatLike, IntLike
from jaxspec.ops.backend import KernelUnavailableError, insisting
from jaxspec.ops.layers.int8_heads import Int8Heads
from jaxspec.testing.model_probe import BLOCK, ROWS, Pass, Probe, check_structure

# Trees of nodes, each given as the parent of every node.
_CHAIN = [-1, 0, 1, 2, 3]
_TREE = [-1, 0, 0, 1, 2]
# Five more nodes, hung from the first five. Node 7's path is 0, 2, 4, 5, 7.
_BRANCHED = [*_TREE, 4, 1, 5, 3, 0]
# Five more in a chain, below node 4.
_EXTENDED = [*_TREE, 4, 5, 6, 7, 8]
# Most checks use short sequences. The default length of the others is well past a window of 1,024.
_SHORT, _LONG = 4 * BLOCK, 1280
# The logits of a long pass take much memory, and two rows are enough to differ in length.
_LONG_ROWS = 2
_OTHER_SIZES = {
    "a row alone": (1, _SHORT),
    "a larger batch": (35, _SHORT),
    "a longer pass": (2, 150),
}
_SUMS = ("dot_general", "reduce_sum", "cumsum", "conv_general_dilated", "ragged_dot_general")

_WINDOW = (
    "a sliding window that the cached and the full pass apply differently. Measure it from "
    "block.positions, and give it to KVCache.empty. A CursorModel's fn must write at the cursor, "
    "not into a ring"
)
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
    "a long prompt": _WINDOW,
    "a late tree": _WINDOW,
    "late pending nodes": _WINDOW,
    "a late token": _WINDOW,
    **dict.fromkeys(_OTHER_SIZES, "a result follows the size of the pass that it is part of"),
}


def check_model(
    model: Model,
    reference: Callable[[Array], AnyArray] | None = None,
    *,
    tolerance: FloatLike | None = None,
    seed: IntLike = 0,
    bitwise: bool = False,
    length: IntLike | None = None,
) -> dict[str, float]:
    """Runs a `Model` as decoding would, and compares its logits with a full pass.

    The checks run on 20 tokens, and the main ones again at the end of `length` tokens, where a
    sliding window matters. Use weights large enough that context changes the logits.

    Args:
        model: The model to check.
        reference: The original `fn(tokens [B, T]) -> logits [B, T, V]`, if the model adapts one.
            By default, the model's own pass over a whole sequence with an empty cache.
        tolerance: The largest error allowed, as a share of the spread (standard deviation) of the
            logits. By default 0.001; 0.1 if any weight has 16 bits or fewer; 0.3 with an int8
            cache.
        seed: Decides the tokens.
        bitwise: Whether all logits must have equal bits, also in passes of other sizes, with up to
            35 rows or 150 tokens. A failure then names the line of the first sum that is not on
            the kernels. It takes no `tolerance`.
        length: The longest sequence, of at least 20 tokens. By default 1,280, or the model's
            context if that is shorter. For a window of more than 1,024, give a length beyond it.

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
    check_structure(model, _SHORT)
    if length is None:
        length = min(_LONG, model.context_length or _LONG)
    length = static_int("length", length, _SHORT, model.context_length)
    rounding = 0.3 if has_int8_cache(model) else 0.1 if has_coarse_weights(model) else 1e-3
    default = 0 if bitwise else rounding
    allowed = default if tolerance is None else tolerance
    checker = _Checker(Probe(model, reference, ROWS, _SHORT), rng, allowed, bitwise)
    _check_short_sequences(checker)
    if bitwise:
        _check_other_sizes(checker)
    if length > _SHORT:
        try:
            probe = Probe(model, reference, _LONG_ROWS, length)
            _check_long_sequences(replace(checker, probe=probe), length)  # It shares `errors`.
        except Exception as error:
            error.add_note(
                f"The model passed on {_SHORT} tokens, and failed on {length}. If it cannot take "
                "that many, give it a context_length."
            )
            raise
    return checker.errors


@dataclass
class _Checker:
    """Compares logits, and keeps the largest error of each check that has passed."""

    probe: Probe
    rng: np.random.Generator
    allowed: FloatLike
    bitwise: bool
    errors: dict[str, float] = field(default_factory=dict)

    def draw(self, count: int = BLOCK) -> np.ndarray:
        """Random tokens, `count` for each of the probe's rows."""
        shape = self.probe.rows, count
        return self.rng.integers(self.probe.model.vocab_size, size=shape, dtype=np.int32)

    def block(self, check: str, parents: list[int], earlier: Pass | None = None) -> Pass:
        """Runs the nodes of the tree `parents` that `earlier` has not, and compares them."""
        count = len(parents) - (0 if earlier is None else earlier.tokens.shape[1])
        done = self.probe.forward(self.draw(count), parents, earlier)
        self.compare(check, done, self.probe.expected(done))
        return done

    def isolation(
        self, check: str, parents: list[int], changed: int, unaffected: list[int]
    ) -> None:
        """Changes the token of one node, which the `unaffected` nodes must not notice."""
        tokens = self.draw()
        before = self.probe.forward(tokens, parents).logits
        tokens[:, changed] = (tokens[:, changed] + 1) % self.probe.model.vocab_size
        done = self.probe.forward(tokens, parents)
        wanted = done.logits.copy()
        wanted[:, unaffected] = before[:, unaffected]
        self.compare(check, done, wanted)

    def compare(self, check: str, done: Pass, wanted: np.ndarray) -> None:
        """Raises at the first node whose logits are too far from `wanted`."""
        by_node = _errors(done.logits, wanted)
        self.errors[check] = max(self.errors.get(check, 0.0), float(by_node.max()))
        if self.errors[check] <= self.allowed:
            return
        node, row = np.argwhere(self.allowed < by_node.T)[0]
        model = self.probe.model
        rounding = f" Or it is rounding. {first_loose_sum(model)}." if self.bitwise else ""
        raise AssertionError(
            f"{type(model).__name__} fails the check of {check}: at row {row}, position "
            f"{len(done.sequences[row][node]) - 1}, logits are off by {by_node[row, node]:.3g} of "
            f"their spread, and {self.allowed:g} is allowed. Likely cause: {_CAUSES[check]}."
            f"{rounding}"
        )


def _check_short_sequences(check: _Checker) -> None:
    probe, whole_chains = check.probe, [[0, 1, 2, 3, 4]] * ROWS
    check.isolation("causality", _CHAIN, 3, [0, 1, 2])
    probe.commit(check.block("full pass", _CHAIN), whole_chains)
    chain = check.block("cache", _CHAIN)
    check.block("single token", [-1])
    probe.commit(chain, [[0, 1, 2], [], [0, 1, 2, 3, 4]])
    check.block("ragged rows", _CHAIN)
    check.isolation("tree mask", _TREE, 1, [0, 2, 4])
    tree = check.block("tree positions", _TREE)
    branched = check.block("pending nodes", _BRANCHED, tree)
    probe.commit(branched, [[0, 2, 4, 5, 7], [0, 1, 6], [0, 9]])
    probe.commit(check.block("compaction", _CHAIN), whole_chains)
    # The rows now hold 18, 13 and 17 tokens, so this block overruns the first and the last.
    done = probe.forward(check.draw(), _CHAIN)
    fits = np.array([[len(text) <= _SHORT for text in row] for row in done.sequences])
    wanted = probe.expected(done)
    logits = np.where(fits[..., None], done.logits, wanted)
    check.compare("capacity", done._replace(logits=logits), wanted)


def _check_other_sizes(check: _Checker) -> None:
    probe, tokens = check.probe, check.draw(_SHORT)
    wanted = probe.first_tokens(tokens).logits
    for name, (rows, length) in _OTHER_SIZES.items():
        padding = min(length, probe.model.context_length or length) - _SHORT
        done = probe.first_tokens(np.pad(np.resize(tokens, (rows, _SHORT)), ((0, 0), (0, padding))))
        check.compare(name, done, wanted[:rows])


def _check_long_sequences(check: _Checker, length: int) -> None:
    probe = check.probe
    prompt = probe.prefill(check.draw(length - 2 * BLOCK))
    check.compare("a long prompt", prompt, probe.expected(prompt))
    tree = check.block("a late tree", _TREE)
    extended = check.block("late pending nodes", _EXTENDED, tree)
    probe.commit(extended, [[0, 2, 4, 5, 6], [0, 1, 3]])
    for _ in range(2):  # The second token reads what the first has stored.
        probe.commit(check.block("a late token", [-1]), [[0]] * _LONG_ROWS)


def _errors(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each node's largest error, divided by the spread of the logits; infinite for a NaN."""
    finite = wanted[np.isfinite(wanted)]
    spread = finite.std() if finite.size else 0.0
    with np.errstate(invalid="ignore"):
        gaps = np.where(got == wanted, 0, np.abs(got - wanted))
    return np.where(np.isnan(gaps), np.inf, gaps).max(axis=-1) / (spread or 1.0)


def has_coarse_weights(model: Model) -> bool:
    """Whether any floating-point weight has 16 bits or fewer."""
    dtypes = map(jnp.result_type, jax.tree.leaves(model))
    return any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in dtypes)


def has_int8_cache(model: Model) -> bool:
    """If so, a difference in a key's last bit can grow into a whole step of int8."""
    cache = jax.eval_shape(lambda: model.init_cache(1, 1))
    parts = jax.tree.leaves(cache, is_leaf=lambda node: isinstance(node, Int8Heads))
    return any(isinstance(part, Int8Heads) for part in parts)


def first_loose_sum(model: Model) -> str:
    """A sentence that says where the model first computes a sum outside the kernels.

    XLA orders such a sum's additions by the shapes, so its bits change with the size of the pass.
    """

    def logits(model: Model, tokens: jax.Array) -> jax.Array:
        return model.head(model.forward(*causal_inputs(model, tokens)).hidden)

    try:
        with insisting():
            program = jax.make_jaxpr(logits)(model, jnp.zeros((2, 2), jnp.int32))
    except KernelUnavailableError as error:
        return f"A product, a norm or attention runs in XLA: {error.reason}"
    if (first := next(_loose_sums(program.jaxpr), None)) is None:
        return "Every sum runs on the kernels, so look for operations that XLA may fuse"
    place = source_info_util.summarize(first.source_info)
    return f"The first sum that XLA orders is the {first.primitive.name} at {place}"


def _loose_sums(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if equation.primitive.name in _SUMS:
            if jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):  # pyright: ignore
                yield equation
        elif not str(equation.params.get("name")).startswith("jaxspec_"):
            for inner in jaxprs_in_params(equation.params):
                yield from _loose_sums(inner)
