"""The URL of a server or of a proxy."""

import base64
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from vipline.errors import ConfigError

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}


class Url(NamedTuple):
    scheme: str
    host: str
    port: int
    authority: str  # The host and port as they were written, for the Host header.
    path: str
    username: str
    password: str

    def __str__(self) -> str:
        """The user's name and password are left out, since this goes to the log."""
        return f"{self.scheme}://{self.authority}{self.path}"


def is_host(text: str) -> bool:
    """Whether TLS could take this for a name or an address."""
    return bool(re.fullmatch(r"([\w:%-]{1,63}\.)*[\w:%-]{1,63}\.?", text, re.ASCII))


def parse_url(text: str, what: str, schemes: tuple[str, ...]) -> Url:
    """A URL without a scheme gets the first of `schemes`. `what` names it in an error."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"{schemes[0]}://{text}")
        is_plain_text = text.isascii() and text.isprintable() and " " not in text
        if parts.scheme in schemes and parts.hostname and is_host(parts.hostname) and parts.port != 0 and is_plain_text:
            return Url(
                parts.scheme,
                parts.hostname,
                parts.port or _DEFAULT_PORTS[parts.scheme],
                parts.netloc.rpartition("@")[2],
                parts.path.rstrip("/"),
                unquote(parts.username or ""),
                unquote(parts.password or ""),
            )
    except ValueError:
        pass
    raise ConfigError(f"{what} {text.rpartition('@')[2]!r} is not an {' or '.join(sorted(schemes))} URL")


def basic_authorization(username: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{username}:{password}".encode()).decode()
