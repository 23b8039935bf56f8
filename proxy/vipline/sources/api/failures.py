"""How a request to the API can fail, and how to tell an operator."""

import os
import ssl

from msgspec import Struct

from vipline.errors import SourceError

_X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT = 18


class _Cause(Struct):
    reason: str | None = None


class _Details(Struct, rename="camel"):
    causes: list[_Cause] | None = None
    retry_after_seconds: int | None = None


class ApiStatus(Struct):
    """The body of an error response, and the object of a watch's ERROR event."""

    code: int = 0
    message: str = ""
    details: _Details | None = None


class StatusError(Exception):
    """The server answered with an error."""

    def __init__(self, status: ApiStatus, retry_after: float = 0) -> None:
        super().__init__(f"{status.code} {status.message[:500]}".strip())
        details = status.details or _Details()
        self.code = status.code
        self.retry_after = retry_after or details.retry_after_seconds or 0
        self.is_too_old = status.code == 410
        self.is_too_new = "too large resource version" in status.message.lower() or any(
            cause.reason == "ResourceVersionTooLarge" for cause in details.causes or ()
        )


class Unreachable(ConnectionError):
    """No connection could be made. The pool of connections delays the next attempt, so callers need not."""


class NotProcessed(ConnectionError):
    """The connection ended before the server took the request, so it can be sent again on another."""


class ReadTimeout(ConnectionError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"the server was silent for {seconds:.0f} s")


class MalformedResponse(ValueError):
    """The body of a response cannot be decoded."""


FAILURES = (StatusError, MalformedResponse, OSError, SourceError)


def describe(error: BaseException) -> str:
    if isinstance(error, StatusError) and error.code == 401:
        return f"the credentials were refused ({error})"
    if isinstance(error, ssl.SSLCertVerificationError) and error.verify_code == _X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
        return (
            "its certificate is not trusted: it is self-signed, or looks so because it has its authority's subject and "
            "no authority key id. Reissue it with another subject, or make that very certificate the "
            "certificate-authority"
        )
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed: {(error.reason or str(error)).lower().replace('_', ' ')}"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return str(error) or "the connection was closed"
