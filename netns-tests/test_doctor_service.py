"""`vipline doctor NAMESPACE/SERVICE` tells the Pod's faults from the node's and the path's."""

import json

import pytest

from lab import traffic
from lab.network import V4, V6
from lab.proxy import NFTABLES
from support.manifests import endpoint_slice, node, pod_endpoint, service, serving

IP, FAR = "10.96.0.1", "10.128.0.9"
NODES = node(), node("node-2", addresses=["192.168.60.3"]), node("node-3", addresses=["10.128.0.3"])


@pytest.fixture
def web(lab):
    """It starts the proxy with these endpoints, by Pod name."""

    def start(pods, **fields):
        listed = [
            pod_endpoint(name, address, **{"nodeName": "node-3"} if address == FAR else {})
            for name, address in pods.items()
        ]
        address = "fd00:96::1" if ":" in listed[0]["addresses"][0] else IP
        proxy = lab.proxy(NFTABLES)
        proxy.write(
            *NODES,
            service("web", address, protocols=["TCP"]),
            endpoint_slice("web", listed, **fields),
            *serving("other", "10.96.0.2", [V4.b], port=81),
        )
        return proxy.start()

    return start


def diagnose(proxy):
    result = proxy.ask("doctor", "web", "-o", "json")
    found = json.loads(result.stdout)
    assert result.returncode == bool(found["findings"])
    return {endpoint["pod"]: endpoint["state"] for endpoint in found["endpoints"]}, found


def on_remote(lab, rule):
    lab.sh("nft -f -", "remote", f"table inet fault {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}")


def test_a_healthy_service_has_nothing_to_note(web):
    states, found = diagnose(web({"web-a": V4.a, "web-r": V4.r}))
    assert (states, found["findings"], found["notes"]) == ({"web-a": "ok", "web-r": "ok"}, [], [])


def test_a_wrong_target_port_is_refused(web):
    states, found = diagnose(web({"web-r": V4.r}, port=9))
    (finding,) = found["findings"]
    assert (states, "targetPort" in finding["fix"]) == ({"web-r": "refused"}, True)
    assert finding["summary"] == f"Endpoint {V4.r}:9/tcp (web-r on node-2) of default/web refuses connections"


def test_silence_behind_a_live_node_is_a_note_until_clients_fail_too(web, lab):
    proxy = web({"web-a": V4.a, "web-r": V4.r})
    on_remote(lab, f"ip daddr {V4.r} drop")
    for _ in range(2):  # The first run's probes are no clients.
        states, found = diagnose(proxy)
        assert (states["web-r"], found["findings"]) == ("silent", [])
    assert "though its node does" in found["notes"][0]["text"]
    for _ in range(30):
        lab.enter_context(traffic.dial(lab, "client", IP, 80, "tcp"))
    (finding,) = diagnose(proxy)[1]["findings"]
    assert "delete" not in finding["fix"]


@pytest.mark.parametrize(
    ("pods", "fault", "evidence"),
    [
        ({"web-r": V4.r}, "ip route replace blackhole 10.244.2.0/24", "This node has no route"),
        ({"web-r": V4.r, "web-far": FAR}, "ip route del 10.244.2.0/24", "Endpoints on node-3 answer"),
    ],
)
def test_a_missing_route_is_a_finding(web, lab, pods, fault, evidence):
    proxy = web(pods)
    lab.sh(fault)
    (finding,) = (entry for entry in diagnose(proxy)[1]["findings"] if entry["check"] == "endpoint")
    assert ("web-r on node-2" in finding["summary"], evidence in " ".join(finding["evidence"])) == (True, True)


def test_a_silent_node(web, lab):
    proxy = web({"web-a": V4.a, "web-r": V4.r})
    on_remote(lab, "drop")
    states, found = diagnose(proxy)
    assert (states["web-r"], found["findings"][0]["fix"]) == ("node-silent", "kubectl describe node node-2")


@pytest.mark.parametrize("at", [V4, V6], ids=["v4", "v6"])
def test_an_mtu_black_hole_comes_with_the_size_that_passes(web, lab, at):
    proxy = web({"web-a": at.a, "web-r": at.r})
    on_remote(lab, "meta length > 1400 drop")
    states, found = diagnose(proxy)
    assert states == {"web-a": "ok", "web-r": "mtu"}
    assert "Packets of 1400 bytes pass. Those of 1500 vanish" in found["findings"][0]["evidence"][0]


def test_a_pod_with_a_smaller_mtu_is_no_black_hole(web, lab):
    lab.sh("ip link set eth0 mtu 1400", "pod-a")
    assert diagnose(web({"web-a": V4.a}))[0] == {"web-a": "ok"}


def test_an_endpoint_that_is_much_slower_than_its_peers(web, lab):
    proxy = web({"web-a": V4.a, "web-r": V4.r, "web-s": V4.s})
    # Each connection's first SYN is lost.
    on_remote(lab, f"ip daddr {V4.s} tcp flags syn numgen inc mod 2 0 drop")
    assert diagnose(proxy)[0] == {"web-a": "ok", "web-r": "ok", "web-s": "slow"}


def test_without_a_service_it_says_what_was_not_tried(web):
    result = web({"web-r": V4.r}, port=9).ask("doctor")
    assert (result.returncode, "vipline doctor NAMESPACE/SERVICE" in result.stdout) == (0, True)


def test_a_plain_host_needs_no_node(lab):
    proxy = lab.proxy(NFTABLES)
    proxy.write(*serving("web", IP, [V4.r]))
    assert "Node" not in proxy.command("doctor", "--hostname-override=plain").stdout


def test_ready_follows_the_services_endpoints(web, lab):
    proxy = web({"web-r": V4.r, "web-s": V4.s})
    on_remote(lab, f"ip daddr {V4.r} drop")
    assert proxy.ask("ready", "web").stdout == "ready\n"
    on_remote(lab, f"ip daddr {V4.s} drop")
    results = [proxy.ask("ready", name) for name in ("web", "missing")]
    assert [(result.returncode, result.stdout) for result in results] == [
        (1, "not ready: no endpoint of default/web answers this host\n"),
        (1, "not ready: there is no Service default/missing\n"),
    ]


def test_pods_are_named_wherever_an_endpoint_is_shown(web, lab):
    proxy = web({"web-a": V4.a, "web-r": V4.r})
    for command in ["status"], ["connections"], ["explain", "--source", "web-a"]:
        assert "web-r on node-2" in proxy.ask(*command, "default/web").stdout


@pytest.mark.parametrize("program", ["nft", "iptables-nft", "iptables-legacy"])
def test_a_fault_behind_a_long_ban_list_is_found(lab, program):
    proxy = lab.proxy(NFTABLES)
    proxy.write(*(endpoint for n in range(1, 201) for endpoint in serving(f"s{n}", f"10.96.0.{n}", [f"10.128.1.{n}"])))
    banned = [*(f"saddr 100.{64 + n // 65536}.{n // 256 % 256}.{n % 256}" for n in range(20_000)), "daddr 10.128.1.99"]
    if program == "nft":
        rules = "".join(f"ip {match} drop\n" for match in banned)
        lab.sh("nft -f -", stdin=f"table ip bans {{ chain in {{ type filter hook forward priority 0;\n{rules}}}\n}}")
    else:
        rules = "".join(f"-A FORWARD -{match[0]} {match.split()[1]} -j DROP\n" for match in banned)
        lab.sh(f"{program}-restore", stdin=f"*filter\n{rules}COMMIT\n")
    found = json.loads(proxy.start().ask("doctor", "-o", "json").stdout)
    assert [finding["services"] for finding in found["findings"]] == [["default/s99"]]
