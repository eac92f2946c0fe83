"""Checks that an argument follows its protocol, and says what is missing if it does not."""

import jax


def check_protocol(name: str, value: object, protocol: type) -> None:
    """Raises TypeError unless `value` is a pytree with every member of `protocol`."""
    kind = type(value).__name__
    members = [member for member in vars(protocol) if not member.startswith("_")]
    if missing := [member for member in members if not hasattr(value, member)]:
        raise TypeError(
            f"{name} must be a {protocol.__name__}; got {kind}, which lacks {', '.join(missing)}"
        )
    if jax.tree_util.all_leaves([value]):
        raise TypeError(
            f"{name} must be a pytree, so that jit can take it; got {kind}. Make it a frozen "
            "dataclass and decorate it with jax.tree_util.register_dataclass"
        )
