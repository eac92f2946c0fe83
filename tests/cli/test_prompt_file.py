import json

import pytest

from jaxspec.cli.prompt_file import read_prompts

PROMPTS = ["Où est\u2028le café ?", '  {braces} and "quotes"']
TEXT = "\n".join(PROMPTS)
RECORDS = [{"prompt": prompt} for prompt in PROMPTS]
JSON_LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)


def read(tmp_path, data, name="prompts", **options):
    (tmp_path / name).write_bytes(data)
    return read_prompts(str(tmp_path / name), **options)


@pytest.mark.parametrize("text", [TEXT, JSON_LINES, json.dumps(RECORDS, indent=2)])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_the_same_prompts_however_they_were_saved(tmp_path, text, encoding, newline):
    entries = read(tmp_path, f"\n{text}\n".replace("\n", newline).encode(encoding))
    assert [entry.fields for entry in entries] == RECORDS


def test_lines_are_counted_as_an_editor_counts_them(tmp_path):
    for data in (b"a\n\nb\n", b'{"prompt": "a"}\r\n\r\n{"prompt": "b"}'):
        assert [entry.line for entry in read(tmp_path, data)] == [1, 3]


def test_a_whole_number_may_have_a_point(tmp_path):
    (entry,) = read(tmp_path, b'{"prompt": "a", "top_k": 12.0, "top_p": 0.5}')
    assert repr(entry.fields) == "{'prompt': 'a', 'top_k': 12, 'top_p': 0.5}"


def test_the_format_can_be_stated(tmp_path):
    assert read(tmp_path, b'{"a": 1}', file_format="text")[0].fields == {"prompt": '{"a": 1}'}
    assert read(tmp_path, b'"a"', file_format="jsonl")[0].fields == {"prompt": "a"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n\n", "holds no prompts"),
        (b"fine\ncaf\xe9", "line 2: not valid utf-8; save it as UTF-8"),
        ("text".encode("utf-16-le"), "UTF-16 with no byte order mark"),
        (b'{"prompt": "a"}\n{"prompt": "b', "line 2: not valid JSON"),
        (b'{"messages": [{"role": "User"}]}', "line 1: a role must be a lower-case word"),
        (b'{"text": "a"}', 'line 1: must be an object with either "prompt"'),
        (b'{"prompt": 3}', 'line 1: must be an object with either "prompt"'),
        (b'{"prompt": "a", "messages": []}', 'line 1: must be an object with either "prompt"'),
    ],
)
def test_what_cannot_be_read_is_refused_by_line(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, data)
