"""A tracker, filled from plain dicts."""

from ipaddress import ip_network

import msgspec

from vipline.capabilities import Capabilities
from vipline.config.settings import Settings
from vipline.kube import objects
from vipline.model import Forward, FrontendKey
from vipline.tracker import Tracker

CLUSTER_CIDRS = ip_network("10.244.0.0/16"), ip_network("fd00:244::/32")


def settings(**fields):
    return Settings(**{"node_name": "node-1", "cluster_cidrs": CLUSTER_CIDRS, **fields})


def slim(obj):
    return msgspec.convert(obj, getattr(objects, obj["kind"]))


def feed(tracker, obj, is_present=True):
    if is_present:
        tracker.put(slim(obj))
    else:
        tracker.delete(type(slim(obj)), objects.key_of(slim(obj)))


def tracked(*manifests, capabilities=None, host=None, **fields):
    tracker = Tracker(settings(**fields), capabilities or Capabilities())
    if host:
        tracker.set_host(host)
    for obj in manifests:
        feed(tracker, obj)
    tracker.collect()
    return tracker


def frontend(tracker, address, port=80, protocol="tcp"):
    return tracker.ruleset.frontends.get(FrontendKey(address, protocol, port))


def brief(outcome):
    """Such as "10.244.1.11 10.244.2.31 masq", or "reject"."""
    if not isinstance(outcome, Forward):
        return str(outcome)
    return " ".join([*(endpoint.address for endpoint in outcome.endpoints), *["masq"] * outcome.masquerade])
