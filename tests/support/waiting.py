"""Waiting for things that happen by themselves, and for things that tests need."""

import os
import time

import pytest

# An emulated guest is this many times slower.
SLOWDOWN = float(os.environ.get("VIPLINE_TEST_SLOWDOWN", "1"))


def eventually(look, desired=True, seconds=15):
    """The timeout is generous, since it measures nothing."""
    deadline = time.monotonic() + seconds * SLOWDOWN
    while (seen := look()) != desired and time.monotonic() < deadline:
        time.sleep(0.02 * SLOWDOWN)
    assert seen == desired, f"wanted {desired!r}, still {seen!r}"


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
