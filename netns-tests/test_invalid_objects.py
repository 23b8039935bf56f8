"""One invalid object never blocks another."""

from lab.network import V4
from lab.traffic import SILENT
from support.manifests import endpoint, endpoint_slice, service, serving
from support.waiting import eventually

NAMES = [
    "n" * 63,
    "n" * 300,
    'a" } ; flush ruleset ; #',
    "a\n-F\nCOMMIT\n",
    "a' -j DROP --comment \\",
    "$(reboot) `id` %s {0} \x1b[2J \x00 é",
]


def test_names_stay_text(proxy):
    objects = (
        serving(name, f"10.96.0.{number}", [V4.r], namespace=name, sessionAffinity="ClientIP")
        for number, name in enumerate(NAMES, 1)
    )
    proxy.serve(*(obj for pair in objects for obj in pair))
    for number in range(1, len(NAMES) + 1):
        assert proxy.lab.reached(f"10.96.0.{number}", times=1) == {V4.r}
    assert proxy.agrees()


def test_what_is_usable_in_an_odd_object_is_served(proxy):
    odd = service(
        "odd", "010.096.000.001", externalIPs=["::ffff:198.51.100.1", "fd00:e::1", "junk", "0.0.0.0"], future=1
    )
    odd["spec"]["ports"] += [{"port": 70000}, {"port": 81, "protocol": "QUIC"}, {"port": None}]
    listed = ["010.244.002.031", endpoint("fd00:244:2::31"), endpoint("127.0.0.1"), {"addresses": None}]
    fqdn = endpoint_slice("odd", ["example.test"], name="names") | {"addressType": "FQDN"}
    proxy.serve(
        odd,
        endpoint_slice("odd", listed),
        fqdn,
        service("null", "10.96.0.3", ports=None),
        *serving("fine", "10.96.0.2", [V4.s]),
    )
    assert proxy.lab.reached("10.96.0.1") == proxy.lab.reached("198.51.100.1") == {V4.r}
    assert proxy.lab.reached("10.96.0.2") == {V4.s}
    assert proxy.lab.metric("vipline_skipped_objects") == 8  # one is the lab's marker


def test_ranges_of_every_length_load(proxy):
    ranges = [f"{256 - 2 ** (8 - n % 8) if n % 8 else 0}.{n}.0.0/{n}" for n in range(9, 33)] + [
        f"fd{n:02x}::/{n}" for n in range(16, 129)
    ]
    objects = service(
        "lb",
        "10.96.0.1",
        "fd00:96::1",
        ingress=["203.0.113.1", "fd00:1b::1"],
        loadBalancerSourceRanges=[*ranges, "192.168.50.100/32"],
    )
    proxy.serve(objects, endpoint_slice("lb", [V4.r]))
    assert proxy.lab.reached("203.0.113.1", origin="outside") == {V4.r}
    assert proxy.agrees()


def test_ranges_of_many_lengths_admit_their_own_clients_alone(proxy):
    others = ["64.0.0.0/3", "172.16.0.0/13"]
    near = serving(
        "near", "10.96.0.1", [V4.r], ingress=["203.0.113.1"], loadBalancerSourceRanges=[*others, "192.168.50.96/29"]
    )
    far = serving(
        "far", "10.96.0.2", [V4.s], ingress=["203.0.113.2"], loadBalancerSourceRanges=[*others, "192.168.50.96/30"]
    )
    proxy.serve(*near, *far)
    assert proxy.lab.reached("203.0.113.1", origin="outside") == {V4.r}
    assert proxy.lab.reached("203.0.113.2", origin="outside", times=2) == {SILENT}
    assert proxy.agrees()


def test_the_loser_of_a_conflict_is_reported_and_takes_over(proxy):
    older = serving("z-older", "10.96.0.1", [V4.r], externalIPs=["198.51.100.1"], created="2025-01-01T00:00:00Z")
    newer = serving("a-newer", "10.96.0.2", [V4.s], externalIPs=["198.51.100.1"], created="2026-01-01T00:00:00Z")
    proxy.serve(*newer, *older)
    assert proxy.lab.reached("198.51.100.1") == {V4.r}
    assert "default/a-newer: 198.51.100.1:80/tcp belongs to default/z-older" in proxy.log()
    proxy.serve(*newer)
    assert proxy.lab.reached("198.51.100.1") == {V4.s}
    eventually(lambda: proxy.lab.metric("vipline_conflicts"), 0)
