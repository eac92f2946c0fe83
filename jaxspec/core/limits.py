"""The largest sizes that decoding accepts, and the buckets that lengths are rounded up to."""

MAX_TOKENS = 2**24
"""The most tokens in a prompt, and in an output."""
MAX_ROWS = 2**24
"""The most rows in a batch, samples included."""
MAX_DEPTH = 256
"""The most drafts along one path."""
MAX_NODES = 4096
"""The most nodes in a draft tree."""
MAX_WORDS = 2**16
"""The most EOS ids, stop words or bad words of one row."""
MAX_WORD_LENGTH = 1024
"""The most tokens in a stop word or a bad word."""

LONGER_CONTEXT = "If the model can go further, load it with a larger context_length="
"""Ends the error for a sequence that does not fit a model's context."""

_SMALLEST_BUCKET = 16
_LARGEST_STRIDE = 1024


def bucket(length: int) -> int:
    """The next of 16, 32, 64, ..., 1024, 2048, 3072, ...: few shapes, so few compilations."""
    if length > _LARGEST_STRIDE:
        return -(-length // _LARGEST_STRIDE) * _LARGEST_STRIDE
    return max(_SMALLEST_BUCKET, 1 << (length - 1).bit_length())
