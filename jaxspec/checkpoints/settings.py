"""Reads the keys of a JSON config, and warns of keys that go unread or contradict each other."""

import reprlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from warnings import warn

from jaxspec.core.checks import positive
from jaxspec.core.types import JsonValue, PathLike


class ConfigReader:
    """One JSON object of a config. A null is a key left unstated, unless a method says otherwise.

    Args:
        stated: The object.
        warnings: Collects what the user should be warned of.
        prefix: What messages put before a key's name.

    Attributes:
        defaults: Values for absent keys, which come before the defaults that methods are given.
        unread: The stated keys that nothing has asked for yet.
    """

    def __init__(
        self, stated: Mapping[str, JsonValue], warnings: list[str], prefix: str = ""
    ) -> None:
        self.stated, self.warnings, self.prefix = stated, warnings, prefix
        self.defaults: Mapping[str, JsonValue] = {}
        self.unread = {key: value for key, value in stated.items() if value is not None}

    def get(self, key: str, default: JsonValue = None) -> JsonValue:
        """The value of `key`, null included, or `default` if it is absent."""
        self.unread.pop(key, None)
        return self.stated.get(key, self.defaults.get(key, default))

    def size(self, key: str, default: int | None = None, largest: int = 2**31 - 1) -> int:
        """A positive integer."""
        value = self.get(key)
        if value is None:
            value = self.defaults.get(key) if default is None else default
        if value is None:
            raise ValueError(f"{self.prefix}{key} is missing")
        if type(value) is not int or value < 1:
            raise self.refusal(key, "a positive integer, without quotes or a point")
        if value > largest:
            raise self.refusal(key, f"at most {largest}")
        return value

    def count(self, key: str, default: int) -> int:
        """An integer of at least 0. A null counts as 0."""
        return self.size(key, default) if self.get(key, default) else 0

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. A null is refused."""
        return positive(self.prefix + key, self.get(key, default))

    def flag(self, key: str, default: bool = False) -> bool:
        """True or false. A null is false, as it is to transformers."""
        value = self.get(key, default)
        if value not in (True, False, None):
            raise self.refusal(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        """One of `choices`."""
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.refusal(key, f"one of {', '.join(choices)}")
        return value

    def accept(self, key: str, value: JsonValue) -> None:
        """Counts `key` as read if it holds `value`, the one behaviour that is implemented."""
        if self.stated.get(key) == value:
            self.get(key)

    def override(self, **values: JsonValue) -> None:
        """From here on, reads `values` in place of what is stated."""
        self.stated = {**self.stated, **values}

    def drop(self, *keys: str) -> None:
        """From here on, counts `keys` as unstated."""
        self.stated = {key: value for key, value in self.stated.items() if key not in keys}
        self.unread = {key: value for key, value in self.unread.items() if key not in keys}

    def section(self, key: str) -> "ConfigReader":
        """The object under `key`, which is empty if unstated."""
        value = self.get(key) or {}
        if not isinstance(value, dict):
            raise self.refusal(key, "an object")
        return ConfigReader(value, self.warnings, f"{self.prefix}{key}.")

    def refusal(self, key: str, allowed: str) -> ValueError:
        """The error for a value of `key` that is not what is `allowed`."""
        got = reprlib.repr(self.stated.get(key))
        return ValueError(f"{self.prefix}{key} must be {allowed}; got {got}")

    def describe(self, key: str) -> str:
        """The key and its value, for a message."""
        return f"{self.prefix}{key:.80} = {reprlib.repr(self.stated[key])}"

    def report_unread(self) -> None:
        """Adds a warning that names every key that has not been read."""
        if self.unread:
            self.warnings.append(
                f"its config states {', '.join(map(self.describe, self.unread))}, which jaxspec "
                "does not use; the output is wrong if the model depends on that"
            )


def first_stated(*places: tuple[ConfigReader, str]) -> tuple[ConfigReader, str]:
    """The first place that states a setting, or else the last. Warns of any that disagrees."""
    stated = [(settings, key) for settings, key in places if settings.get(key) is not None]
    chosen, chosen_key = stated[0] if stated else places[-1]
    for settings, key in stated[1:]:
        if settings.get(key) != chosen.get(chosen_key):
            chosen.warnings.append(
                f"its config states both {chosen.describe(chosen_key)} and "
                f"{settings.describe(key)}; the first is used"
            )
    return chosen, chosen_key


@contextmanager
def warnings_about(name: PathLike) -> Iterator[list[str]]:
    """A list that collects warnings about a checkpoint, and issues them to the loader's caller."""
    warnings: list[str] = []
    yield warnings
    for message in dict.fromkeys(warnings):
        warn(f"{name}: {message}", stacklevel=4)
