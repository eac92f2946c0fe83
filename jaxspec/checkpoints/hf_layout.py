"""Where each row of a `Transformer`'s weights lies in a checkpoint of transformers.

An architecture's rules only rearrange rows. So running them on row numbers, in place of the
stored tensors, tells how to take a weight apart again, and no rule is written twice.
"""

import math
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from jaxspec.checkpoints.architectures.architecture import Reader, WeightRequest
from jaxspec.checkpoints.hf_config import TextModel

_WEIGHT_NAME = re.compile(r"^(?:layers\.(\d+)\.)?(.+?)(\.weight|\.bias)?$")


@dataclass(frozen=True)
class Piece:
    """The rows that one weight takes from one stored tensor.

    A row runs along the inputs, or is one number of a vector. Rows are counted across experts.

    Attributes:
        weight: The weight's name in a `Transformer`.
        tensor: The tensor's name within the language model, as in `BareNames`.
        shape: The tensor's shape.
        input_axis: The axis of the tensor that its rows run along, or None for a vector.
        rows: Which rows of the weight these are.
        stored_rows: The row of the tensor that each of them is, in ascending order.
    """

    weight: str
    tensor: str
    shape: tuple[int, ...]
    input_axis: int | None
    rows: np.ndarray
    stored_rows: np.ndarray

    def copies_agree(self, weight: np.ndarray) -> bool:
        """Whether those rows of `weight` that were read from one stored row are still equal."""
        again, rows = np.flatnonzero(np.diff(self.stored_rows) == 0), _as_rows(weight)
        return np.array_equal(rows[self.rows[again]], rows[self.rows[again + 1]])


def is_transposed(model: TextModel, name: str) -> bool:
    """Whether the weight that a `Transformer` calls `name` is stored `[inputs, outputs]`."""
    return model.architecture.transposed and name.startswith("layers.")


def assemble(model: TextModel, tensors: Reader, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """The weight that a `Transformer` calls `name`, from the stored `tensors`."""
    layer, module, kind = _WEIGHT_NAME.findall(name)[0]
    config, architecture, settings = model
    request = WeightRequest(
        shape,
        kind,
        int(layer or 0),
        config,
        settings,
        tensors,
        f"{architecture.tensors['layers']}.{layer}." if layer else "",
        is_transposed(model, name),
        architecture.partial_rotary,
    )
    rule = architecture.tensors[module]
    return request.rows(rule, shape[0]) if isinstance(rule, str) else rule(request)


def pieces_of(
    model: TextModel, stored: Container[str], name: str, shape: tuple[int, ...]
) -> list[Piece]:
    """Where the weight `name` comes from. The `stored` names tell how experts are laid out."""
    # With one input, each number is a row. A run with two shows which axis holds the inputs.
    narrow, wide = _RowNumbers(stored), _RowNumbers(stored)
    *rows, width = shape
    shapes = [(*rows, inputs) if rows else shape for inputs in (1, 2)]
    numbers = assemble(model, narrow, name, shapes[0]).ravel()
    assemble(model, wide, name, shapes[1])
    order, pieces = np.argsort(numbers, kind="stable"), []
    ascending = numbers[order]
    for key, sizes in narrow.shapes.items():
        axis = next((i for i, size in enumerate(sizes) if size != wide.shapes[key][i]), None)
        first = narrow.first[key]
        span = slice(*np.searchsorted(ascending, [first, first + math.prod(sizes)]))
        whole = tuple(width if i == axis else size for i, size in enumerate(sizes))
        pieces.append(Piece(name, key, whole, axis, order[span], ascending[span] - first))
    return pieces


def stored_tensor(pieces: Sequence[Piece], weights: Sequence[np.ndarray]) -> np.ndarray:
    """The tensor that all of `pieces` come from. Each has its weight in `weights`."""
    shape, axis = pieces[0].shape, pieces[0].input_axis
    tensor = np.zeros(shape, np.result_type(*weights))
    rows = tensor[:, None] if axis is None else np.moveaxis(tensor, axis, -1)
    for piece, weight in zip(pieces, weights, strict=True):
        if not piece.copies_agree(weight):
            raise ValueError(
                f"{piece.weight} holds two copies of {piece.tensor}, which differ, so only a whole "
                "model can hold them; export it with its adapters merged"
            )
        places = np.unravel_index(piece.stored_rows, rows.shape[:-1])
        rows[places] = _as_rows(weight)[piece.rows]
    return tensor


def _as_rows(weight: np.ndarray) -> np.ndarray:
    return weight.reshape(-1, weight.shape[-1] if weight.ndim > 1 else 1)


class _RowNumbers:
    """Stands in for the stored tensors, and numbers their entries one tensor after another."""

    def __init__(self, stored: Container[str]) -> None:
        self._stored, self._count = stored, 0
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.first: dict[str, int] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._stored

    def read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        if key not in self.shapes:
            self.shapes[key], self.first[key] = shape, self._count
            self._count += math.prod(shape)
        return self.first[key] + np.arange(math.prod(shape)).reshape(shape)
