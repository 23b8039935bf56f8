"""Session affinity for port ranges, and when the relay has no room to remember a client."""

import pytest

from support.manifests import annotated, endpoint_slice, service, serving
from support.tracking import tracked
from vipline.model import FrontendKey
from vipline_backends.kit.nft.names import INTERNAL
from vipline_backends.userspace import balancer

ENDPOINTS = [f"10.244.2.{n}" for n in range(40, 60)]
KEY = FrontendKey("10.96.0.1", "tcp", 80)


@pytest.mark.parametrize(("second_address", "groups"), [("10.244.2.41", 1), ("10.244.2.40", 3)])
def test_a_range_is_one_group_if_its_endpoints_differ_by_address(second_address, groups):
    ranged = annotated(service("media", "10.96.0.1", sessionAffinity="ClientIP"), port_range="tcp=80-82")
    first, second = endpoint_slice("media", ["10.244.2.40"]), endpoint_slice("media", [second_address], port=9000)
    second["metadata"]["name"] += "-second"
    frontends = tracked(ranged, first, second).ruleset.frontends
    affinities = [frontends[KEY._replace(port=port)].pod.affinity for port in (80, 81, 82)]
    assert len({affinity.range_group or affinity.group for affinity in affinities}) == groups
    assert len({affinity.group for affinity in affinities}) == 3


def test_a_full_relay_evicts_only_expired_clients_and_hashes_new_ones(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(balancer, "MAX_REMEMBERED_CLIENTS", 2)
    monkeypatch.setattr(balancer.time, "monotonic", lambda: now[0])
    relay = balancer.Balancer()
    relay.put(KEY, tracked(*serving("web", KEY.address, ENDPOINTS, sessionAffinity="ClientIP")).ruleset.frontends[KEY])

    def choices(clients):
        return [relay.choose(balancer.ClientFlow(KEY, INTERNAL, f"10.0.0.{client}", 999)) for client in clients]

    remembered, hashed = choices([1, 2]), choices(range(3, 13))
    assert (choices([1, 2]), choices(range(3, 13))) == (remembered, hashed)
    assert len(set(hashed)) > 1
    now[0] += 20_000
    assert choices([3, 4]) != hashed[:2]
