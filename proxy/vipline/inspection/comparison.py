"""How the kernel differs from what is wanted."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from vipline.backend import Line, load_backend
from vipline.daemon.wiring import enter_and_check, tracker_for
from vipline.errors import Unavailable
from vipline.inspection.subject import Subject, ask_running_proxy, load, log_problems
from vipline.kernel import netns
from vipline.preview.consequences import Consequence
from vipline.preview.kernel import consequences_in_kernel
from vipline.tracker import Tracker

# Time enough for the running proxy to write a change that it has just heard of.
_SETTLE_SECONDS = 0.1


class Comparison(NamedTuple):
    tracker: Tracker
    # The rules that the kernel lacks, and those that it should not hold.
    lines: Sequence[Line]
    consequences: Sequence[Consequence]


def compare_with_kernel(subject: Subject, warn: bool = True, wants_consequences: bool = False) -> Comparison:
    """A running proxy goes on writing while we look, so a difference counts only if a second look shows it too."""
    first = _compare(subject, warn, wants_consequences and not subject.answer)
    if not subject.answer or not first.lines:
        return first
    time.sleep(_SETTLE_SECONDS)
    again = ask_running_proxy(subject.settings)
    if not again.answer:
        raise Unavailable("the running proxy has just stopped")
    tracker, lines, found = _compare(again, False, wants_consequences)
    differing = {line.service for line in set(first.lines).intersection(lines)}
    return Comparison(
        tracker, [it for it in lines if it.service in differing], [it for it in found if it.service in differing]
    )


def _compare(subject: Subject, warn: bool, wants_consequences: bool) -> Comparison:
    settings = subject.settings
    backend = load_backend(settings.mode, settings)
    tracker = tracker_for(settings, backend)
    try:
        with netns.inside(settings.netns):
            enter_and_check(settings, backend)
        load(subject, tracker, on_host=True)
        if warn:
            log_problems(tracker)
        with netns.inside(settings.netns):
            snapshot = backend.read()
            held = snapshot.frontends() if wants_consequences else None
            lines = list(backend.plan(tracker.ruleset, snapshot).lines())
    finally:
        backend.stop()
    differing = {line.service for line in lines if line.service}
    return Comparison(tracker, lines, consequences_in_kernel(tracker, held, differing) if wants_consequences else ())
