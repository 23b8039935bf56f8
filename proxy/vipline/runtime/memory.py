"""Asking the C library to hold less memory. Only glibc has these calls, and only glibc needs them."""

import contextlib
import ctypes

_M_ARENA_MAX = -8


def use_one_arena() -> None:
    """Each thread would keep a heap of its own, though the interpreter's lock lets only one allocate at a time."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    """Return freed heap memory to the kernel."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
