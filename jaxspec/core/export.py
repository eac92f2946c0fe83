"""Teaches `jax.export` to serialise the structure of the library's pytrees, as JSON."""

import dataclasses
import json
import pkgutil

import jax

from jaxspec.core.static_function import StaticFunction

_PACKAGE = "jaxspec."


def register_dataclass(cls: type) -> None:
    """Registers a pytree class whose static data is a tuple."""
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=_name(cls),
        serialize_auxdata=lambda constants: json.dumps(constants, default=_encode).encode(),
        deserialize_auxdata=lambda text: _with_tuples(json.loads(text, object_hook=_decode)),
    )


def register_named_tuples() -> None:
    """Registers every named tuple that the package has defined so far. Call it once."""
    for cls in tuple.__subclasses__():
        if cls.__module__.startswith(_PACKAGE):
            jax.export.register_namedtuple_serialization(cls, serialized_name=_name(cls))


@dataclasses.dataclass(frozen=True, eq=False)
class _ExportedFunction:
    """Stands for a function whose work is in the exported program. Its namesakes match it."""

    name: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StaticFunction | _ExportedFunction) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _encode(value: object) -> object:
    if isinstance(value, StaticFunction | _ExportedFunction):
        return {"function": value.name}
    if dataclasses.is_dataclass(value):
        return {"class": _name(type(value)), "fields": list(vars(value).items())}
    if hasattr(value, "tolist"):  # A NumPy scalar.
        return value.tolist()  # pyright: ignore[reportAttributeAccessIssue]
    raise TypeError(f"a static field must hold numbers or strings to be exported; got {value!r}")


def _decode(record: dict[str, object]) -> object:
    match record:
        case {"function": str(name)}:
            return _ExportedFunction(name)
        case {"class": str(name), "fields": list(fields)} if name.startswith(_PACKAGE):
            value = object.__new__(pkgutil.resolve_name(name))
            vars(value).update(map(_with_tuples, fields))  # pyright: ignore
            return value
    raise ValueError(f"an exported static field must be one of jaxspec's; got {record}")


def _with_tuples(value: object) -> object:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
