"""How the kernel's rules differ from the desired ones."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from vipline.backend import Line, load_backend
from vipline.diagnose.kernel_impact import consequences_in_kernel
from vipline.impact.consequences import Consequence
from vipline.kernel import netns
from vipline.kernel.host import require_net_admin
from vipline.startup import enter_and_check, tracker_for
from vipline.subject import Subject, ask_again, load, load_offline, log_problems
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
    tracker, lines, found = _compare(ask_again(subject, None), False, wants_consequences)
    differing = {line.service for line in set(first.lines).intersection(lines)}
    return Comparison(
        tracker,
        [line for line in lines if line.service in differing],
        [consequence for consequence in found if consequence.service in differing],
    )


def compare(subject: Subject) -> Comparison:
    """Compare one Service's rules if the proxy was asked about one and its mode supports that, or else all."""
    found = _compare_one_service(subject)
    return found or compare_with_kernel(ask_again(subject, None) if subject.question else subject, warn=False)


def _compare_one_service(subject: Subject) -> Comparison | None:
    """Returns None if only the whole ruleset can be compared."""
    first = _look_up(subject)
    if not first or not first.lines:
        return first
    time.sleep(_SETTLE_SECONDS)
    second = _look_up(ask_again(subject, subject.question))
    seen = set(first.lines)
    return second and second._replace(lines=[line for line in second.lines if line in seen])


def _look_up(subject: Subject) -> Comparison | None:
    # While syncs fail, the kernel may also hold frontends that the Service no longer has.
    if not subject.question or not subject.state or subject.state.sync.failure:
        return None
    backend, tracker = load_offline(subject, warn=False)
    service = subject.question.service
    own = {key: frontend for key, frontend in tracker.ruleset.frontends.items() if frontend.service == service}
    try:
        with netns.inside(subject.settings.netns):
            require_net_admin()
            lines = backend.lacking(replace(tracker.ruleset, frontends=own))
    finally:
        backend.stop()
    return None if lines is None else Comparison(tracker, [line._replace(service=service) for line in lines], ())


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
            actual = snapshot.frontends() if wants_consequences else None
            lines = list(backend.plan(tracker.ruleset, snapshot).lines())
    finally:
        backend.stop()
    differing = {line.service for line in lines if line.service}
    return Comparison(tracker, lines, consequences_in_kernel(tracker, actual, differing) if wants_consequences else ())
