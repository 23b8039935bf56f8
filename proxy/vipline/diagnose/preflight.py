"""Looking at a node before a migration, without changing it."""

import dataclasses

from vipline.backend import load_backend
from vipline.config.load import load_settings
from vipline.config.settings import Settings
from vipline.daemon.takeover import find_removable
from vipline.diagnose.firewall_impact import newly_dropped
from vipline.diagnose.migration import KUBE_PROXY_MODES, Difference, differences
from vipline.diagnose.preflight_report import PreflightReport
from vipline.errors import SourceError, Unavailable
from vipline.kernel import netns
from vipline.kernel.host import old_kernel_warning, require_net_admin
from vipline.startup import enter_and_check, tracker_for
from vipline.subject import Subject, load


def inspect_node(settings: Settings) -> PreflightReport:
    backend = load_backend(settings.mode, settings)
    obstacles = list[str]()
    found = list[Difference]()
    with netns.inside(settings.netns):
        # Without the privilege nothing can be said about the node, so that is an error and not a finding.
        require_net_admin()
        try:
            enter_and_check(settings, backend)
        except Unavailable as error:
            obstacles.append(str(error))
        finally:
            backend.stop()
    removable, failures = find_removable(settings, "kube-proxy")
    modes = {leftover.mode for leftover in removable}
    kube_proxy = _settings_of_kube_proxy(settings, next((mode for mode in KUBE_PROXY_MODES if mode in modes), None))
    tracker = tracker_for(settings, backend)
    try:
        delta = load(Subject(settings), tracker, on_host=True)
    except SourceError as error:
        obstacles.append(str(error))
    else:
        checked = [service for service, probes in delta.probes.items() if probes]
        found = differences(tracker, checked, kube_proxy)
        path_now = load_backend(kube_proxy.mode, kube_proxy).traffic_path() if removable else backend.traffic_path()
        obstacles += newly_dropped(settings, backend, tracker, path_now)
        if tracker.node is None and not settings.files:
            obstacles.append(f"there is no Node named {settings.node_name!r}: check --hostname-override")
    return PreflightReport(
        node=settings.node_name,
        mode=settings.mode,
        kube_proxy_mode=kube_proxy.mode,
        obstacles=obstacles + failures,
        removals=[leftover.description for leftover in removable],
        differences=found,
        limits=list(backend.limits),
        warnings=[warning] if (warning := old_kernel_warning()) else [],
    )


def _settings_of_kube_proxy(settings: Settings, mode_in_kernel: str | None) -> Settings:
    """kube-proxy follows its file, whatever flags we were given beside it. Without one, its rules tell its mode."""
    if settings.config:
        theirs = load_settings({"--config": settings.config}).settings
        return dataclasses.replace(theirs, node_name=settings.node_name, files=settings.files)
    return dataclasses.replace(settings, mode=mode_in_kernel or "iptables")
