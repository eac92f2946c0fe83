"""A checkpoint's tokens: splits text into them, and joins them into text."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator

from jaxspec.core.checks import import_extra
from jaxspec.core.types import JsonObject

_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
_NO_ID = 2**32 - 1
# A byte-level vocabulary writes a visible byte as itself, and numbers the others from 256.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(code): byte for code, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}), 256)
}


class TokenVocabulary:
    """The pipeline that a `tokenizer.json`, given as `spec`, describes. `tokenizers` runs it.

    Attributes:
        ids: Each token's id. There may be gaps.
        special: The text of each special token, by id.
    """

    def __init__(self, spec: JsonObject, *, split_special_tokens: bool = False) -> None:
        tokenizers = import_extra("tokenizers", "a checkpoint's tokenizer")
        # Settings for training, which would cut a prompt short, pad it, or spell it at random.
        spec = spec | {"truncation": None, "padding": None}
        spec["model"] = spec["model"] | {"dropout": None}
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._backend.encode_special_tokens = split_special_tokens
        self._added = self._backend.get_added_tokens_decoder()
        self.ids: dict[str, int] = self._backend.get_vocab()
        self.special: dict[int, str] = {
            index: token.content for index, token in self._added.items() if token.special
        }

        decoder = json.dumps(spec.get("decoder"))
        self._has_byte_tokens = '"ByteFallback"' in decoder
        self._is_byte_level = '"ByteLevel"' in decoder
        self._marks_spaces = '"Metaspace"' in decoder or '"Replace"' in decoder
        self._respelled: dict[int, str] = {}
        if self._is_byte_level:  # Its decoder would take an added token's é for one byte.
            spell = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            self._respelled = {
                index: spell.pre_tokenize_str(token.content)[0][0]
                for index, token in self._added.items()
            }

    def split(self, text: str) -> list[int]:
        """The ids of `text`, with nothing put around them."""
        return self._backend.encode(text, add_special_tokens=False).ids

    def join(self, ids: Iterable[int], keep_special: bool = False) -> str:
        """The text of `ids`, less those that are unknown and, unless kept, special."""
        found = (
            self._respelled.get(index) or self._backend.id_to_token(index)
            for index in ids
            if keep_special or index not in self.special
        )
        tokens = [token for token in found if token is not None]
        if self._has_byte_tokens:
            tokens = list(_with_valid_bytes(tokens))
        decoder = self._backend.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(tokens)

    def token_bytes(self) -> list[bytes]:
        """The bytes that each id adds in the middle of a text; none if special or unknown."""
        decoder, spelled = self._backend.decoder, [b""] * (max(self.ids.values()) + 1)
        if not (self._is_byte_level or self._marks_spaces):
            raise ValueError("the tokenizer must be byte-level or SentencePiece's; got another")
        for token, index in self.ids.items():
            if index in self.special:
                continue
            if self._has_byte_tokens and _BYTE.fullmatch(token):
                spelled[index] = bytes.fromhex(token[3:5])
            elif not self._is_byte_level:
                spelled[index] = decoder.decode(["a", token])[1:].encode()
            elif index in self._added or not _BYTE_OF.keys() >= set(token):
                spelled[index] = token.encode()
            else:
                spelled[index] = bytes(map(_BYTE_OF.__getitem__, token))
        return spelled

    def ids_around_text(self) -> tuple[list[int], list[int]]:
        """The ids that the pipeline puts before a text, and after it."""
        text = self._backend.encode("", add_special_tokens=False)
        text.pad(1, pad_id=_NO_ID)
        ids = self._backend.post_process(text).ids
        return ids[: ids.index(_NO_ID)], ids[ids.index(_NO_ID) + 1 :]


class SentencePieceVocabulary(TokenVocabulary):
    """`tokenizers` finds the added tokens, and SentencePiece itself splits the text between them.

    Args:
        spec: A `tokenizer.json` with every piece as a word, which splits only at added tokens.
        spaced: A `tokenizer.model`, which may put a space before a text.
        bare: The same model, set never to put that space.
        space_after_added: Whether text after an added token gets that space too.
    """

    def __init__(
        self, spec: JsonObject, spaced: bytes, bare: bytes, *, space_after_added: bool
    ) -> None:
        super().__init__(spec)
        processor = import_extra("sentencepiece", "a tokenizer.model").SentencePieceProcessor
        self._spaced, self._bare = processor(model_proto=spaced), processor(model_proto=bare)
        self._adds_space, self._space_after_added = spaced != bare, space_after_added

    def split(self, text: str) -> list[int]:
        parts, ids = self._backend.encode(text, add_special_tokens=False), []
        for index, (start, end) in zip(parts.ids, parts.offsets, strict=True):
            part = text[start:end]
            if index in self._added and part.strip() == self._added[index].content.strip():
                ids.append(index)
            elif start == 0 or self._space_after_added:
                ids += self._spaced.encode(part)
            elif self._adds_space and part[0] == " " and part[1:]:
                ids += self._spaced.encode(part[1:])  # Some models strip a leading space.
            else:
                ids += self._bare.encode(part)
        return ids

    def ids_around_text(self) -> tuple[list[int], list[int]]:
        return [self._bare.bos_id()] if self._bare.bos_id() >= 0 else [], []


def _with_valid_bytes(tokens: list[str]) -> Iterator[str]:
    """Spells U+FFFD for each bad sequence, as `tokenizers` would lose its whole run of bytes."""
    for are_bytes, run in itertools.groupby(tokens, lambda token: bool(_BYTE.fullmatch(token))):
        if are_bytes:
            text = bytes(int(token[3:5], 16) for token in run).decode(errors="replace")
            yield from (f"<0x{byte:02X}>" for byte in text.encode())
        else:
            yield from run
