"""A Service's name as a comment in the kernel."""

import re
from urllib.parse import quote, unquote
from zlib import crc32

# nft's limit for a comment. The longest namespace/name that the API allows has 127 characters.
_MAX_LENGTH = 128
_needs_no_quoting = re.compile("[a-z0-9/-]*").fullmatch


def label(service: str) -> str:
    """Only letters, digits and `/_.-~%`, which no rule syntax gives a meaning inside quotes."""
    text = service if _needs_no_quoting(service) else quote(service, errors="backslashreplace")
    return text if len(text) <= _MAX_LENGTH else f"{text[: _MAX_LENGTH - 9]}~{crc32(text.encode()):08x}"


def service_of(text: str) -> str:
    return unquote(text)
