"""The `vipline` command."""

import gc
import signal


def hold_sighup() -> None:
    """SIGHUP must not kill a daemon that is still importing its modules. It is delivered once it has a handler."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])


def release_sighup() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])


def collect_seldom() -> None:
    """Nearly all that we allocate lives long and has no cycles, so frequent collections only cause pauses."""
    gc.set_threshold(50_000, 20, 100)


def main() -> None:
    hold_sighup()
    collect_seldom()
    from vipline.cli import app

    app.main()
