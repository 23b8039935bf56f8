"""Waiting until kube-proxy has taken a node back, after which our rules can go without a gap."""

import contextlib
import http.client
import logging
import time

from prometheus_client.parser import text_string_to_metric_families

from vipline.config.settings import Settings
from vipline.config.values import BindAddress, format_duration
from vipline.daemon.takeover import find_removable
from vipline.errors import ConfigError, Unavailable, ViplineError
from vipline.kernel import instance, netns

log = logging.getLogger(__name__)

# kube-proxy's /healthz already answers 200 before its first sync. This gauge is set only by a sync that succeeded.
_SYNCED = "kubeproxy_sync_proxy_rules_last_timestamp_seconds"
# kube-proxy sets this gauge at its start, for each IP family that it is going to sync.
_QUEUED = "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds"
_LOOPBACK_OF_ANY = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_PAUSE_SECONDS = 0.5
_ANSWER_SECONDS = 5.0
_MAX_BYTES = 16 << 20


def wait_for_kube_proxy(settings: Settings, seconds: float) -> None:
    if settings.metrics_address is None:
        raise ConfigError("--wait-for-kube-proxy reads kube-proxy's metrics: give their --metrics-bind-address")
    host, port = settings.metrics_address
    address = BindAddress(_LOOPBACK_OF_ANY.get(host, host), port)
    deadline = time.monotonic() + seconds
    logged = None
    while reason := _reason_to_wait(settings.netns, address):
        if time.monotonic() >= deadline:
            raise Unavailable(f"nothing was removed, since after {format_duration(seconds)} {reason}")
        if reason != logged:
            log.info("waiting, since %s", reason)
            logged = reason
        time.sleep(_PAUSE_SECONDS)
    log.info("kube-proxy has synced")


def require_nothing_left(settings: Settings) -> None:
    found, failures = find_removable(settings, "cleanup")
    if left := failures + [f"{leftover.description} could not be removed" for leftover in found]:
        raise ViplineError("; ".join(left))
    log.info("nothing of vipline's is left")


def _reason_to_wait(namespace: str, address: BindAddress) -> str | None:
    # vipline exports kube-proxy's metrics too, so it must not be taken for it.
    if instance.is_running(namespace):
        return "vipline is still running"
    try:
        with netns.inside(namespace):
            return _what_is_unsynced(_fetch_metrics(address))
    except (OSError, http.client.HTTPException, ValueError) as error:
        return f"kube-proxy's metrics cannot be read at {address}: {getattr(error, 'strerror', None) or error}"


def _fetch_metrics(address: BindAddress) -> str:
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=_ANSWER_SECONDS)) as connection:
        connection.request("GET", "/metrics")
        response = connection.getresponse()
        if response.status != http.client.OK:
            raise ValueError(f"the status is {response.status}")
        return response.read(_MAX_BYTES).decode()


def _what_is_unsynced(metrics: str) -> str | None:
    """Why kube-proxy does not count as synced, if it does not. Its older releases have no `ip_family` label."""
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    if any(sample.name == "vipline_build_info" for sample in samples):
        return "the metrics are vipline's, and not kube-proxy's"
    synced = {sample.labels.get("ip_family") for sample in samples if sample.name == _SYNCED and sample.value > 0}
    if not synced:
        return "kube-proxy has not synced yet"
    missing = {sample.labels.get("ip_family") for sample in samples if sample.name == _QUEUED} - synced
    return f"kube-proxy has not synced {missing.pop()} yet" if missing else None
