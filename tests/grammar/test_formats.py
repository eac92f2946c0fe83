"""Each format allows its ordinary values, and only what another parser takes."""

import datetime
import ipaddress
import json
import re
import uuid
from urllib.parse import urlsplit

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.grammar.automata import accepts, dumps, of_schema, texts

URIS = [
    *("http://localhost:8080/", "https://example.com/docs#install", "https://example.com?q=1"),
    *("https://example.org/caf%C3%A9", "https://en.wikipedia.org/wiki/C_(programming_language)"),
    *("http://127.0.0.1:65535", "http://[::1]:80/a", "ftp://ann:p%40ss@files.example.com/a;b"),
    *("mailto:ann@example.com", "urn:isbn:0451450523", "file:///etc/hosts", "tel:+1-555-0100"),
    *("s3://my_bucket/key", "git+ssh://git@example.com/a.git", "redis://:secret@cache:6379/0"),
    *(
        "HTTPS://Example.COM#top",
        "https://xn--bcher-kva.example/?a=1&b=*,!$'",
        "https://1password.com",
    ),
    "data:text/plain;base64,SGk=",
]
NOT_URIS = [
    *("example.com", "/a", "http://", "http:a", "http://a b", "http://a/%zz", "http://a/#b#c"),
    *("http://a:65536", "http://1.2.3.256", "http://[1]", "http://a/é", "1a://b"),
]
# For each format: values that it must allow, values that it must ban, and a parser.
FORMATS = {
    "uri": ([*URIS, "https://example.com/?sig=" + "a%2Fbcdefg" * 45], NOT_URIS, pydantic.AnyUrl),
    "email": (
        [
            *("ann@my-cool-site.com", "o'brien@example.com", "First.M.Last+tag@Mail.Example.co.uk"),
            *("a@b.c", "root@localhost", "a.b.c.d.e@1.2.3.4.5.museum", "a" * 64 + "@example.com"),
        ],
        ["ann", "@a.com", "a..b@a.com", ".a@a.com", "a@-a.com", "a@a..com", "a" * 65 + "@a.com"],
        re.compile(r"[^@ .]+(\.[^@ .]+)*@[A-Za-z0-9.-]{1,253}").fullmatch,
    ),
    "hostname": (
        [
            *("s3.us-east-1.amazonaws.com", "localhost", "DB-01", "a.b.c.d.e.f.g.example.com"),
            *("xn--bcher-kva.example", "a" * 63 + ".com", "www." + "a" * 63 + ".com"),
        ],
        ["", "-a.com", "a-.com", "a..com", "a_b.com", "a" * 64, "a.b." + "c" * 64],
        lambda text: len(text.encode("idna")) <= 253,
    ),
    "uri-reference": ([*URIS, "", "/a?b", "../a#b", "//a.org"], ["a b", ":a", "#a#"], urlsplit),
    "iri": (["http://bücher.example/東京"], ["/é", "http://a b"], urlsplit),
    "duration": (
        ["P1Y2M3DT4H5M6S", "PT90M", "P2W", "PT1H1.5S"],
        ["P", "PT", "P1H", "1D"],
        re.compile(r"P[\w.]+").fullmatch,
    ),
    "regex": (
        ["", r"^(\+\d{1,3} )?[0-9a-f_.-]+?\.(?:js|(t(s)))\b$", r"[^\]1-5]{2,10}|\u00e9"],
        ["[", "(", "a)", "*", "a**", "^*", "[z-a]", "[^]", "a{3,2}", r"\q", r"\1", "\\"],
        re.compile,
    ),
    "json-pointer": (["", "/a~1b/0"], ["a", "/~2"], re.compile("(?s)(/.*)?").fullmatch),
    "ipv4": (["0.0.0.0", "255.255.255.255"], ["1.2.3", "01.2.3.4"], ipaddress.IPv4Address),
    "ipv6": (["::", "2001:DB8::1", "::ffff:1.2.3.4"], ["1::2::3", "1:2"], ipaddress.IPv6Address),
    "uuid": (["123E4567-E89B-12D3-A456-426614174000"], ["123e4567"], uuid.UUID),
    "date": (["0800-12-25", "0004-02-29"], ["0000-01-01"], datetime.date.fromisoformat),
    "time": (["23:59:59.123456789Z"], ["24:00:00Z", "12:00:00"], datetime.time.fromisoformat),
    "date-time": (
        ["2024-02-29T00:00:00-08:00", "2024-01-01T10:00:00.1234567Z"],
        ["2024-01-01T10:00:00"],
        datetime.datetime.fromisoformat,
    ),
}


def built_for(name, **keywords):
    return of_schema({"type": "string", "format": name} | keywords)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        *((name, None) for name in FORMATS),
        *(("uri", 60), ("uri", 2083), ("email", 20), ("email", 100), ("email", 254)),
        *(("hostname", 30), ("date-time", 25)),
    ],
)
def test_a_format_alone_and_beside_a_length(name, most):
    valid, invalid, parse = FORMATS[name]
    built = built_for(name, **({"maxLength": most} if most else {}))
    allowed = [value for value in valid + invalid if accepts(built, dumps(value))]
    assert allowed == [value for value in valid if len(value) <= (most or len(value))]
    for value in map(json.loads, texts(built)):
        assert parse(value) is not None
        assert len(value) <= (most or len(value))


def test_a_format_beside_a_pattern():
    built = built_for("email", pattern=r"@example\.com$", minLength=14)
    values = ["ann@example.com", "a@example.com", "ann@example.org", "a n@example.com"]
    assert [value for value in values if accepts(built, json.dumps(value))] == values[:1]


offsets = st.integers(-1439, 1439).map(lambda n: datetime.timezone(datetime.timedelta(minutes=n)))
GENERATED = {
    "date": st.dates().map(str),
    "date-time": st.datetimes(timezones=offsets).map(datetime.datetime.isoformat),
    "time": st.times(timezones=offsets).map(str),
    "ipv4": st.ip_addresses(v=4).map(str),
    "ipv6": st.ip_addresses(v=6).flatmap(lambda x: st.sampled_from([str(x), x.exploded])),
    "uuid": st.uuids().map(str),
}


@pytest.mark.parametrize("name", GENERATED)
def test_generated_values(name):
    built = built_for(name)

    @settings(max_examples=50, deadline=None, derandomize=True, database=None)
    @given(GENERATED[name])
    def check(value):
        assert accepts(built, json.dumps(value))

    check()


def test_dates_are_those_of_the_calendar():
    built = built_for("date")
    for year in (1900, 2000, 2023, 2024):
        days = (datetime.date(year, 1, 1) + datetime.timedelta(n) for n in range(366))
        spelled = (f"{year}-{month:02}-{day:02}" for month in range(14) for day in range(33))
        wanted = [str(day) for day in days if day.year == year]
        assert [each for each in spelled if accepts(built, f'"{each}"')] == wanted
