import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxspec as js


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


def test_a_stop_string_is_found_however_it_is_split():
    tokenizer = Pieces(b"\n\n", b"\n", b"x\n", b"\ny")
    assert pushed(js.TextStream(tokenizer, "\n\n"), [0, 2]) == ["\n\n", ""]
    assert pushed(js.TextStream(tokenizer, "\n\n"), [1, 1, 2]) == ["\n", "\n", ""]
    assert pushed(js.TextStream(tokenizer, "\n\n"), [2, 3, 2]) == ["x\n", "\n", ""]


@pytest.mark.hub
def test_a_stop_string_is_found_when_its_ids_are_not_the_encoders():
    tokenizer = js.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    generated = [*tokenizer.encode("\n") * 2, *tokenizer.encode("More")]
    assert tokenizer.encode("\n\n") != generated[:2]
    assert pushed(js.TextStream(tokenizer, "\n\n"), generated) == ["\n", "\n", ""]


def test_the_prompt_keeps_a_leading_space_but_is_not_searched():
    assert pushed(js.TextStream(PIECES, "b a", prompt=[0, 1]), [0, 0]) == [" a", " a"]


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
