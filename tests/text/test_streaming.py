import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec as js

pytestmark = pytest.mark.quick


class Pieces:
    """Tokens are byte strings, and the text loses its leading space, as in SentencePiece."""

    def __init__(self, *pieces):
        self.pieces = pieces

    def decode(self, ids):
        return b"".join(self.pieces[i] for i in ids).decode(errors="replace").removeprefix(" ")


def pushed(text, tokens):
    return [text.push(token) for token in tokens]


def test_a_character_is_never_split():
    assert pushed(js.TextStream(js.ByteTokenizer()), [0xE2, 0x82, 0xAC]) == ["", "", "€"]


def test_whole_characters_do_not_wait_for_a_partial_one():
    text = js.TextStream(Pieces(b"a\xe2", b"\x82\xac"))
    assert pushed(text, [0, 1, 0]) == ["a", "€", "a"]
    assert [text.flush(), text.flush()] == ["\ufffd", ""]


PIECES = Pieces(b" a", b"b", b"", b" ", b"\xe2", b"\x82", b"\xac", b"\xac \xe2", b"\xff", b"\n")


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.integers(0, 9), max_size=12), st.lists(st.text("ab €\n", min_size=1, max_size=3))
)
def test_the_pieces_spell_the_whole_text_up_to_the_first_stop(tokens, stop_strings):
    whole = PIECES.decode(tokens)
    ends = [whole.index(string) + len(string) for string in stop_strings if string in whole]
    text = js.TextStream(PIECES, stop_strings)
    assert "".join(pushed(text, tokens)) + text.flush() == whole[: min(ends, default=None)]
    assert text.stopped == bool(ends)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.text("ab€", max_size=12), st.lists(st.text("ab€", min_size=1, max_size=4)))
def test_a_stop_string_that_is_left_out_never_shows_and_nothing_else_waits(whole, stop_strings):
    spans = [(whole.index(x) + len(x), whole.index(x)) for x in stop_strings if x in whole]
    text, sent = js.TextStream(js.ByteTokenizer(), stop_strings, include_stop_string=False), ""
    for end, character in enumerate(whole, 1):
        sent += "".join(pushed(text, character.encode()))
        assert text.stopped or any(
            x.startswith(whole[len(sent) : end]) for x in ["", *stop_strings]
        )
    assert sent + text.flush() == whole[: min(spans)[1] if spans else None]


def test_a_stop_string_is_found_however_it_is_split():
    tokenizer = Pieces(b"\n\n", b"\n", b"x\n", b"\ny")
    assert pushed(js.TextStream(tokenizer, "\n\n"), [0, 2]) == ["\n\n", ""]
    assert pushed(js.TextStream(tokenizer, "\n\n"), [1, 1, 2]) == ["\n", "\n", ""]
    assert pushed(js.TextStream(tokenizer, "\n\n"), [2, 3, 2]) == ["x\n", "\n", ""]


def test_the_prompt_keeps_a_leading_space_but_is_not_searched():
    assert pushed(js.TextStream(PIECES, "b a", prompt=[0, 1]), [0, 0]) == [" a", " a"]


@pytest.mark.parametrize("end", [[], [4, 5, 6], [2] * 100, [3], [8], [4, 5], [8] * 100])
def test_a_leading_space_is_kept_whatever_the_prompt_ends_in(end):
    text = js.TextStream(PIECES, " a", prompt=[1, *end])
    assert (text.push(0), text.stopped) == (" a", True)


def test_a_character_that_the_prompt_began_is_completed():
    euro = list("€".encode())
    assert pushed(js.TextStream(js.ByteTokenizer(), prompt=euro[:1]), euro[1:]) == ["", "€"]


def test_no_more_of_the_prompt_is_decoded_than_is_needed():
    assert js.TextStream(js.ByteTokenizer(), prompt=[256, 97]).push(98) == "b"


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from([*"🦩€a\ufffd".encode(), 0xFF]), max_size=40))
def test_any_bytes_give_the_text_that_they_decode_to(tokens):
    text = js.TextStream(js.ByteTokenizer())
    assert "".join(pushed(text, tokens)) + text.flush() == js.ByteTokenizer().decode(tokens)


@pytest.mark.parametrize("token", range(10))
def test_a_run_of_any_token_takes_linear_work(token):
    sizes = []

    class Counting:
        def decode(self, ids):
            sizes.append(len(ids))
            return PIECES.decode(ids)

    text, tokens = js.TextStream(Counting()), [1, *[token] * 400, 0]
    assert "".join(pushed(text, tokens)) + text.flush() == PIECES.decode(tokens)
    assert max(sizes) < 40
    assert len(sizes) < 20 * len(tokens)


@pytest.mark.parametrize(
    ("stop", "pieces"),
    [
        ("<end>", ["b", "", "", "", ""]),
        ("\n<end>", ["b", "", "\n", "", ""]),
        ("<end>\n", ["b", "", "\n", "", ""]),
        ("b\n", ["b", "", "\n", "", ""]),
        ("end", ["b", "", "\n", "", "b"]),
    ],
)
def test_a_stop_string_may_spell_out_a_special_token(stop, pieces):
    tokenizer = Pieces(*PIECES.pieces)
    tokenizer.special_tokens = {2: "<end>"}
    text = js.TextStream(tokenizer, stop)
    assert pushed(text, [1, 2, 9, 2, 1]) == pieces
    assert text.stopped == (stop != "end")
    text = js.TextStream(tokenizer, stop, include_stop_string=False)
    left = {"b\n": "", "end": "b\nb", "<end>": "b", "\n<end>": "b", "<end>\n": "b"}[stop]
    assert "".join(pushed(text, [1, 2, 9, 2, 1])) == left


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((PIECES, [""]), ValueError, "stop_strings must not be empty"),
        ((PIECES, [[1, 2]]), TypeError, "stop_strings must be a string or a list of strings"),
        (("gpt2",), TypeError, "tokenizer must have decode"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        js.TextStream(*arguments)
