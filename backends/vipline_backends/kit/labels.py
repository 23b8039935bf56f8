"""A Service's name as a comment in the kernel."""

from functools import lru_cache
from urllib.parse import quote, unquote
from zlib import crc32

# nft's limit. The longest namespace/name that the API allows has 127 characters.
_LONGEST = 128


@lru_cache(16)
def label(service: str) -> str:
    """Only letters, digits and `/_.-~%`, which no rule syntax gives a meaning inside quotes."""
    text = quote(service, errors="backslashreplace")
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 9]}~{crc32(text.encode()):08x}"


def service_of(text: str) -> str:
    return unquote(text)
