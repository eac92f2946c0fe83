"""A Pydantic field allows its type's ordinary values, and none that the type rejects."""

import collections
import dataclasses
import datetime
import enum
import ipaddress
import json
import pathlib
import re
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import Field

from tests.grammar.automata import accepts, of_schema, texts


class Colour(enum.Enum):
    RED = "red"
    REDDISH = "reddish"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    colour: Colour | None = None


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    weight: Annotated[float, Field(gt=0, le=99.5)] = 1


class Open(pydantic.BaseModel, extra="allow", str_strip_whitespace=True):
    name: Annotated[str, Field(min_length=1)]


class Price(pydantic.BaseModel, json_schema_mode_override="serialization"):
    amount: Decimal


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0


NAIVE, AWARE = "2024-05-01T09:30:00", "2024-05-01T09:30:00+02:00"
TIMES = [NAIVE, AWARE, "2024-05-01T09:30:00.250000Z"]
URLS = ["https://example.com/a?b=1#c", "http://localhost:8080/", "ftp://a.org/b", "file:///a/b"]
URLS += ["ws://a.org/", "redis://:secret@cache:6379/0", "mailto:ann@example.com"]
DATES = ["1999-12-31", "2020-01-01", "2020-01-02", "2020-11-30", "2999-01-01"]
NOON = datetime.datetime.fromisoformat("2024-05-10T12:00:00+02:00")
CLOCKS = [
    clock + offset
    for clock in (
        "00:30:00",
        "09:59:59.999999",
        "10:00:00",
        "10:00:00.000001",
        "12:00:00",
        "23:00:00.5",
    )
    for offset in ("", "Z", "+02:00", "-08:00", "+05:30")
]
NEAR_NOON = [f"2024-05-{day:02}T{clock}" for day in (9, 10, 11) for clock in CLOCKS]


class PythonPatterns(pydantic.BaseModel, regex_engine="python-re"):
    word: str = Field(pattern=r"^\w+$")


def late(annotation, **limits):
    """`annotation` with `limits` that follow a validator."""
    return Annotated[annotation, pydantic.AfterValidator(lambda value: value), Field(**limits)]


# Each type with values, valid or not, that the constraint must treat as Pydantic does.
CASES = {
    "str": (str, ["", "é\n", 1]),
    "bool": (bool | None, [True, None]),
    "int": (pydantic.PositiveInt, [1, 0, 10**30]),
    "float": (pydantic.PositiveFloat, [6.02e23, 1e-9, 3.14159265, 0.0]),
    "validated": (Annotated[int, pydantic.AfterValidator(int), Field(gt=3)], [3, 4]),
    "Decimal": (Annotated[Decimal, Field(ge=0)], [19.99, "19.99", "-1", "a"]),
    "money": (
        pydantic.condecimal(max_digits=5, decimal_places=2),
        ["999.99", 0.5, "1000", "0.001"],
    ),
    "share": (
        pydantic.condecimal(max_digits=2, decimal_places=2),
        ["0.25", "0.0", "0", "1.5", 0.5, 0.0],
    ),
    "KafkaDsn": (pydantic.KafkaDsn, ["kafka://broker:9092", "kafka:a"]),
    "digits": (pydantic.condecimal(max_digits=3), ["0.123", "12.3", "12.34"]),
    "search": (pydantic.constr(pattern="^[A-Z]", max_length=9), ["Alice", "alice"]),
    "letters": (
        pydantic.constr(pattern=r"^\w+$"),
        ["José", "Иван", "東京", "Việt", "שלום", "हिन्दी", "น้ำ", "a b", "a÷b", "৴"],
    ),
    "no letters": (pydantic.constr(pattern=r"^\W$"), ["-", "a", "\u093f"]),
    "Python's letters": (pydantic.constr(pattern=re.compile(r"^\w+$")), ["हन", "हिन्दी"]),
    "multiple": (Annotated[int, Field(multiple_of=5, le=20)], [0, -15, 20, 25, 7]),
    "URL's bytes": (pydantic.HttpUrl, ["http://a.b/" + "é" * n for n in (1036, 1037)]),
    "URL or UUID": (pydantic.HttpUrl | uuid.UUID, [*URLS, str(uuid.UUID(int=1))]),
    "set": (set[int], [[1, 2], [1, 1]]),
    "bytes": (pydantic.conbytes(max_length=4), ["abcd", "abcde"]),
    "browser's URL": (
        pydantic.HttpUrl,
        [
            "https://bücher.example/東京?a[]=1|2#é",
            "https://a.org/" + "a" * 2069,
            "http://a/" + "a" * 2080,
        ],
    ),
    "POSIX classes": (
        pydantic.constr(pattern="^[[:digit:][:upper:]_][^[:alpha:]][:a:]$"),
        ["A1a", "_é:", "a1a", "Aaa", "d]]"],
    ),
    "Rust's escapes and flags": (pydantic.constr(pattern=r"^(?i)\x{e9}\p{Han}$"), ["É漢", "e漢"]),
    "spaced count": (pydantic.constr(pattern="^a{1, 2}$"), ["aa", "aaa", "a{1, 2}"]),
    "bracket first": (pydantic.constr(pattern="^[^]a]$"), ["b", "]", "a", "ba]"]),
    "Python's engine": (PythonPatterns, [{"word": "हन"}, {"word": "हिन्दी"}]),
    "flags": (pydantic.constr(pattern=re.compile("^yes$", re.I)), ["YES", "no"]),
    "datetime": (datetime.datetime, TIMES),
    "NaiveDatetime": (pydantic.NaiveDatetime, TIMES),
    "AwareDatetime": (pydantic.AwareDatetime, TIMES),
    "time": (datetime.time, ["09:30:00", "09:30:00Z", "25:00:00"]),
    "date": (pydantic.condate(gt=datetime.date(2020, 1, 1), le=datetime.date(2020, 11, 30)), DATES),
    "PastDate": (pydantic.PastDate, DATES),
    "FutureDate": (pydantic.FutureDate, DATES),
    **{
        f"datetime {name}": (Annotated[datetime.datetime, Field(**{name: NOON})], NEAR_NOON)
        for name in ("gt", "ge", "lt", "le")
    },
    "naive bounds": (
        Annotated[datetime.datetime, Field(gt=NOON.replace(tzinfo=None), le=datetime.datetime.max)],
        NEAR_NOON,
    ),
    "PastDatetime": (pydantic.PastDatetime, [*TIMES, "2999-01-01T00:00:00Z"]),
    "hours": (Annotated[datetime.time, Field(ge=datetime.time(10), lt=datetime.time(12))], CLOCKS),
    "aware hours": (Annotated[datetime.time, Field(gt=NOON.timetz())], CLOCKS),
    "late datetime": (late(datetime.datetime, le=NOON), [x for x in NEAR_NOON if "Z" in x]),
    "late date": (late(datetime.date | None, gt=datetime.date(2020, 1, 1)), DATES),
    "late union": (Annotated[Decimal | int, Field(gt=Decimal(1))], [1, 2, "1.5", "0.5"]),
    "late digits": (late(Decimal, max_digits=3, gt=Decimal("0.5")), ["1", 1.25, "1234", "0.5"]),
    "late pattern": (late(str, pattern="^a", max_length=2), ["ab", "ba", "abc"]),
    "union's length": (Annotated[str | list[int], Field(max_length=1)], ["a", "ab", [1], [1, 2]]),
    "ByteSize": (pydantic.ByteSize, [1, "10", "1 MB", "1.5GiB", "5k", "1 xb", -1]),
    "bounded ByteSize": (Annotated[pydantic.ByteSize, Field(le=999)], [999, 1000, "1 MB"]),
    "timedelta": (datetime.timedelta, ["P1D", "PT1.5S", "-P1Y35DT2H", "P", "a"]),
    "complex": (complex, ["1+2j", "-0.5j", "a"]),
    "Path": (pathlib.Path, ["/a b/é"]),
    "SecretStr": (Annotated[pydantic.SecretStr, Field(min_length=2)], ["ab", "a"]),
    "IPvAnyAddress": (pydantic.IPvAnyAddress, ["10.0.0.1", "::1", "a"]),
    "IPvAnyInterface": (pydantic.IPvAnyInterface, ["10.0.0.1/8", "::1/128", "1.1.1.1/33", "a"]),
    "Fraction": (Fraction, ["-1/3", "0.5", 2, "a"]),
    "Base64Bytes": (pydantic.Base64Bytes, ["aGk=", "", "a"]),
    "ZoneInfo": (zoneinfo.ZoneInfo, ["Europe/Oslo", "UTC", "Europe/Atlantis"]),
    "PostgresDsn": (pydantic.PostgresDsn, ["postgres://me:secret@host:5432/db", "http://a/"]),
    "UUID4": (pydantic.UUID4, [str(uuid.UUID(int=2**127 - 1, version=n)) for n in (1, 4)]),
    "ordered keys": (collections.OrderedDict[int, bool], [{"1": True}, {"a": True}]),
    "UUID": (uuid.UUID, [str(uuid.UUID(int=2**127 - 1)), "a"]),
    "IPv4Address": (ipaddress.IPv4Address, ["10.0.0.1", "::1"]),
    "IPv6Address": (ipaddress.IPv6Address, ["10.0.0.1", "::1"]),
    **{
        name: (getattr(pydantic, name), URLS)
        for name in ("AnyUrl", "HttpUrl", "FileUrl", "FtpUrl", "AnyWebsocketUrl", "RedisDsn")
    },
    "Json": (pydantic.Json[list[int]], ["[1, 2]", "[1", '["a"]']),
    "enums": (tuple[Colour, Level], [["reddish", 10], ["red", 2], ["red"]]),
    "list": (pydantic.conlist(int, min_length=1, max_length=2), [[], [1], [1, 2, 3]]),
    "dataclass": (Point, [{"x": 1}, {"x": 1, "y": 2}, {"y": 2}]),
    "Any": (dict[str, Any], [{"a": [1, {"b": None}]}]),
    "int keys": (dict[int, bool], [{"-12": True}, {"a": True}]),
    "enum keys": (dict[Level | Colour, bool], [{"10": True, "red": False}, {"2": True}]),
    "date keys": (dict[datetime.datetime, bool], [{NAIVE: True}, {"a": True}]),
    "pattern keys": (dict[pydantic.constr(pattern="^x"), int], [{"xy": 1}, {"y": 1}]),
    "union": (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        [{"kind": "dog", "weight": 0.25}, {}],
    ),
    "mode": (Price, [{"amount": 1.5}, {"amount": "a"}]),
    "config": (Open, [{"name": "a b", "age": 3}, {"name": " "}]),
}


def assert_as_pydantic(annotation, values):
    model = pydantic.create_model("Model", field=annotation)
    built = of_schema(model)

    def is_valid(text):
        try:
            return bool(model.model_validate_json(text))
        except pydantic.ValidationError:
            return False

    spelled = [json.dumps({"field": value}, ensure_ascii=False) for value in values]
    assert [x for x in spelled if accepts(built, x)] == [*filter(is_valid, spelled)] != []
    for text in texts(built):
        model.model_validate_json(text)


@pytest.mark.parametrize("name", CASES)
def test_a_field(name):
    assert_as_pydantic(*CASES[name])


@pytest.mark.parametrize(
    "name",
    [
        "alnum",
        "ascii",
        "blank",
        "cntrl",
        "graph",
        "lower",
        "print",
        "punct",
        "space",
        "word",
        "xdigit",
    ],
)
def test_a_posix_class_has_rusts_characters(name):
    assert_as_pydantic(pydantic.constr(pattern=f"^[[:{name}:]]$"), [*map(chr, range(256))])


@pytest.mark.parametrize(
    "pattern",
    [
        "[a-z&&[^aeiou]]",
        "[a-z--x]",
        "[a~~b]",
        "[a[bc]]",
        "[[:^alpha:]]",
        r"\<a",
        r"\b{end}",
        "(?x)[a b]",
    ],
)
def test_what_python_would_read_otherwise_than_rust_is_refused(pattern):
    model = pydantic.create_model("Model", field=pydantic.constr(pattern=pattern))
    with pytest.raises(ValueError, match=r"#/properties/field: pattern must (have no|escape)"):
        of_schema(model)


def test_an_email_field():
    pytest.importorskip("email_validator")
    values = [
        "o'brien@my-cool-site.com",
        "a@b.co.uk",
        "root@localhost",
        "a@ab--c.com",
        "a@a--b.com",
    ]
    assert_as_pydantic(pydantic.EmailStr, values)


def test_a_bound_on_a_datetime_bans_no_time_that_an_offset_brings_within_it():
    noon = datetime.datetime(2024, 5, 10, 12, tzinfo=datetime.UTC)
    built = of_schema(pydantic.TypeAdapter(Annotated[datetime.datetime, Field(gt=noon)]))
    values = ["2024-05-10T12:00:01Z", "2024-05-09T23:00:00-14:00", "2024-05-07T23:00:00Z"]
    assert [value for value in values if accepts(built, json.dumps(value))] == values[:2]


@pytest.mark.parametrize("annotation", [datetime.timedelta, late(datetime.timedelta)])
def test_a_bound_on_a_duration_is_refused(annotation):
    with pytest.raises(ValueError, match="bounds on a timedelta"):
        of_schema(pydantic.TypeAdapter(Annotated[annotation, Field(gt=datetime.timedelta(0))]))


def test_a_type_adapter():
    assert accepts(of_schema(pydantic.TypeAdapter(datetime.time)), '"09:30:00"')
