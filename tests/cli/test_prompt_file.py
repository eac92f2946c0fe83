import json

import pytest

from jaxspec.cli.prompt_file import read_prompts
from jaxspec.cli.prompts import settings

pytestmark = pytest.mark.quick

PROMPTS = ["Où est\u2028le café ?", '  {braces} and "quotes"']
TEXT = "\n".join(PROMPTS)
RECORDS = [{"prompt": prompt} for prompt in PROMPTS]
JSON_LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def nested(depth):
    return b'{"prompt": "a"}\n{"prompt": "b", "x": ' + b"[" * depth + b"]" * depth + b"}"


def read(tmp_path, data, name="prompts", **options):
    (tmp_path / name).write_bytes(data)
    return read_prompts(str(tmp_path / name), **options)


@pytest.mark.parametrize("text", [TEXT, JSON_LINES, json.dumps(RECORDS, indent=2)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_the_same_prompts_however_they_were_saved(tmp_path, text, encoding, newline):
    entries = read(tmp_path, f"\n{text}\n".replace("\n", newline).encode(encoding))
    assert [entry.fields for entry in entries] == RECORDS


@pytest.mark.parametrize(
    ("data", "places"),
    [
        (b"a\n\nb\n", ["line 1", "line 3"]),
        (b'{"prompt": "a"}\r\n\r\n{"prompt": "b"}', ["line 1", "line 3"]),
        (b'["a", {"prompt": "b"}]', ["record 1 of the array", "record 2 of the array"]),
        (b'["a"]\n["b"]', ["record 1 of the array on line 1", "record 1 of the array on line 2"]),
    ],
)
def test_places_are_counted_as_a_person_counts_them(tmp_path, data, places):
    assert [entry.place for entry in read(tmp_path, data)] == places


def test_a_whole_number_may_have_a_point_and_keeps_it(tmp_path):
    (entry,) = read(tmp_path, b'{"prompt": "a", "top_k": 12.0, "top_p": 0.5}')
    assert repr(settings(entry)) == "{'top_k': 12, 'top_p': 0.5}"
    assert repr(entry.fields) == "{'prompt': 'a', 'top_k': 12.0, 'top_p': 0.5}"


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_of_strings_is_json_under_any_name(tmp_path, indent):
    entries = read(tmp_path, json.dumps(PROMPTS, indent=indent).encode(), "prompts.txt")
    assert [entry.fields for entry in entries] == RECORDS


@pytest.mark.parametrize("line", ["[INST] Hi [/INST]", '["a", "b"] is a list', "One, prompt, two"])
def test_text_that_only_resembles_json_or_a_table_is_text(tmp_path, line):
    assert [entry.fields for entry in read(tmp_path, line.encode())] == [{"prompt": line}]


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.csv", b"text\nHi"), ("a.TSV", b"Hi"), ("a.txt", b'"id";"Prompt"\n1;Hi')],
)
def test_a_table_is_refused_unless_called_text(tmp_path, name, data):
    with pytest.raises(ValueError, match=f"{name} is a table .* Write JSON Lines"):
        read(tmp_path, data, name)
    assert len(read(tmp_path, data, name, file_format="text")) == len(data.splitlines())


def test_a_million_carriage_returns_are_blank_lines(tmp_path):
    assert read(tmp_path, b"\r" * 10**6 + b"a")[0].place == "line 1000001"


def test_a_speaker_may_have_a_name(tmp_path):
    assert read(tmp_path, b'{"messages": [{"role": "Alice", "content": "a"}]}')


def test_the_format_can_be_stated(tmp_path):
    assert read(tmp_path, b'{"a": 1}', file_format="text")[0].fields == {"prompt": '{"a": 1}'}
    assert read(tmp_path, b'"a"', file_format="jsonl")[0].fields == {"prompt": "a"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n\n", "holds no prompts"),
        (b"fine\ncaf\xe9", "line 2: not valid utf-8; save it as UTF-8"),
        (b"PK\3\4\0\0", "is not text"),
        (b'["a", "b", 3]', "record 3 of the array: must be an object"),
        (b'[\n"a",\n"b" "c"]', "line 3: not valid JSON"),
        (b'["a", "b', "line 1: not valid JSON"),
        pytest.param(nested(200), "line 2: JSON nested over 100 deep", id="deep"),
        pytest.param(nested(100_000), "line 2: JSON nested over 100 deep", id="very deep"),
        (b'{"prompt": "a"}\n{"prompt": "b', "line 2: not valid JSON"),
        (b'{"messages": [{"role": "User"}]}', "line 1: a role must be a lower-case word"),
        (b'{"messages": [{"role": "user:"}]}', "line 1: a role must be a lower-case word"),
        (b'{"text": "a"}', 'line 1: must be an object with either "prompt"'),
        (b'{"prompt": 3}', 'line 1: must be an object with either "prompt"'),
        (b'{"prompt": "a", "messages": []}', 'line 1: must be an object with either "prompt"'),
    ],
)
def test_what_cannot_be_read_is_refused_by_line(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, data)
