"""Resolving `explain --source POD` to an address."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from vipline.addresses import family_of, parse_address
from vipline.errors import ConfigError, SourceError
from vipline.model import FrontendKey
from vipline.resolve.candidates import pod_addresses
from vipline.subject import Subject, qualified, read_api
from vipline.tracker import Tracker, queries

# Digits and dots alone are a mistyped address.
_POD_NAME = re.compile(r"([a-z0-9-]+/)?(?=.*[a-z-])[a-z0-9][a-z0-9.-]{0,252}")


def pod_named(source: str | None, target: FrontendKey | str) -> str:
    """The Pod as namespace/name, or "" for an address. A bare name is in the Service's namespace."""
    if not source or parse_address(source):
        return ""
    if not _POD_NAME.fullmatch(source):
        raise ConfigError(f"--source: {source!r} is not an IP address, or a Pod's name")
    return qualified(source, target.partition("/")[0]) if isinstance(target, str) else qualified(source)


def source_address(
    subject: Subject, trackers: Collection[Tracker], pod: str, target: FrontendKey | str
) -> tuple[str, list[str]]:
    """The Pod's address, and notes about it for the report."""
    found = _find(subject, trackers, pod)
    if not found:
        namespace, _, name = pod.partition("/")
        raise ConfigError(
            f"--source: {pod} is not an IP address, or a Pod that is known here. A proxy knows only the Pods that are "
            f"behind a Service: try `kubectl vipline explain {target} --source {namespace}/{name}`"
        )
    frontends = (
        frontend
        for tracker in trackers
        for frontend in tracker.ruleset.frontends.values()
        if frontend.service == target
    )
    families = {frontend.key.family for frontend in frontends} if isinstance(target, str) else {target.family}
    address = min(found, key=lambda address: (family_of(address) not in families, family_of(address)))
    notes = [f"Pod {pod} has the address {address}"]
    here = subject.settings.node_name
    if (node := found[address]) and node != here:
        notes.append(f"that Pod is on {node}, and this is what {here} would do: ask the proxy on {node}")
    return address, notes


def _find(subject: Subject, trackers: Collection[Tracker], pod: str) -> Mapping[str, str | None]:
    if subject.state and subject.question:
        return subject.state.pod_addresses
    found = next(filter(None, (queries.find_pod(tracker, pod) for tracker in trackers)), {})
    if not found and not subject.answer and not subject.settings.files:
        with suppress(SourceError):
            if read := read_api(subject.settings, lambda api: api.read_pod(*pod.split("/"))):
                return dict.fromkeys(pod_addresses(read), read.spec.node_name if read.spec else None)
    return found
