"""Entering a named network namespace. It moves the calling thread, and all that the thread then starts."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from vipline.errors import Unavailable

_CLONE_NEWNET = 0x40000000


def _join(descriptor: int) -> None:
    # os.setns needs Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def enter(name: str) -> None:
    """`name` is one that `ip netns` lists, or a path. The empty name stays where it is."""
    if not name:
        return
    try:
        with open(name if "/" in name else f"/run/netns/{name}") as namespace:
            _join(namespace.fileno())
    except FileNotFoundError:
        raise Unavailable(f"there is no network namespace {name!r}: see `ip netns list`") from None
    except OSError as error:
        raise Unavailable(
            f"cannot enter network namespace {name!r} ({error.strerror}): run as root, or with CAP_SYS_ADMIN"
        ) from None


@contextlib.contextmanager
def inside(name: str) -> Iterator[None]:
    """For opening sockets in the namespace. Do not await inside it: the whole thread has moved."""
    if not name:
        yield
        return
    with open("/proc/thread-self/ns/net") as here:
        enter(name)
        try:
            yield
        finally:
            _join(here.fileno())
