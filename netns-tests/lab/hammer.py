"""Steady new connections, in the background."""

import contextlib
import threading

from lab import traffic


@contextlib.contextmanager
def hammering(lab, *targets):
    """Yields the set of all who answered. A target is an address, or an origin, address and port."""
    seen, stop = set(), threading.Event()
    targets = [("client", target, 80) if isinstance(target, str) else target for target in targets]

    def hammer():
        while not stop.wait(0.01):
            for target in targets:
                with traffic.dial(lab, *target, "tcp") as sock:
                    # Less than the second after which a lost SYN is sent again.
                    seen.add(traffic.exchange([sock], seconds=0.95)[0].who)

    thread = threading.Thread(target=hammer)
    thread.start()
    try:
        yield seen
    finally:
        stop.set()
        thread.join()
