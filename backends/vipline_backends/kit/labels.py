"""A Service's name as a comment in the kernel."""

from functools import lru_cache
from urllib.parse import quote, unquote
from zlib import crc32

# nft's limit for a comment. The longest namespace/name that the API allows has 127 characters.
_MAX_LENGTH = 128


@lru_cache(16)
def label(service: str) -> str:
    """Only letters, digits and `/_.-~%`, which no rule syntax gives a meaning inside quotes."""
    text = quote(service, errors="backslashreplace")
    return text if len(text) <= _MAX_LENGTH else f"{text[: _MAX_LENGTH - 9]}~{crc32(text.encode()):08x}"


def service_of(text: str) -> str:
    return unquote(text)
