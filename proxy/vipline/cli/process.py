"""Settings of the process that are made before any slow import."""

import gc
import signal


def block_sighup() -> None:
    """SIGHUP must not kill a daemon that is still importing. The signal is delivered once it has a handler."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])


def unblock_sighup() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])


def tune_gc() -> None:
    """Nearly all our objects are long-lived and acyclic, so frequent garbage collections only cause pauses."""
    gc.set_threshold(50_000, 20, 100)
