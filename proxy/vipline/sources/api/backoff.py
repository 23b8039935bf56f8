"""Delays between attempts. Every node fails at the same moment, so each delay is random."""

import random

# Short, so that the kernel is current within ten seconds of the server's return.
MAX_DELAY = 5.0
# The nodes' new lists are spread over this many seconds for each byte of JSON that the last one had.
RELIST_SECONDS_PER_BYTE = 1.5e-6
_RELIST_WINDOW_LIMITS = 0.5, 30.0


class Backoff:
    def __init__(self, first: float) -> None:
        self._first = self._delay = first

    def reset(self) -> None:
        self._delay = self._first

    def next(self, max_delay: float = 0) -> float:
        """Each delay is about twice the last, up to MAX_DELAY or to `max_delay` if that is more."""
        delay = min(self._delay, max(MAX_DELAY, max_delay))
        self._delay = 2 * delay
        return random.uniform(delay / 2, delay)


def relist_window(list_bytes: int) -> float:
    """The seconds within which a list of this size is repeated, at a random time."""
    shortest, max_delay = _RELIST_WINDOW_LIMITS
    return min(shortest + list_bytes * RELIST_SECONDS_PER_BYTE, max_delay)
