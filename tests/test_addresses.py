import ipaddress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vipline.addresses import merge_networks, parse_address, parse_network


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.0.0.1", "10.0.0.1"),
        ("010.000.000.009", "10.0.0.9"),
        ("::ffff:10.0.0.1", "10.0.0.1"),
        ("::FFFF:a00:1", "10.0.0.1"),
        ("::ffff:010.0.0.1", "10.0.0.1"),
        ("FD00:0:0::0001", "fd00::1"),
        *(
            (junk, None)
            for junk in (
                "",
                "10.0.0",
                "10.0.0.256",
                "10.0.0.1\n",
                "10.0.0.1\0",
                "fe80::1%eth0",
                "\u0661.0.0.1",
                "\ud800",
            )
        ),
    ],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize(
    ("text", "network"),
    [
        (" 10.1.2.3/8\t", "10.0.0.0/8"),
        ("010.0.0.0/08", "10.0.0.0/8"),
        ("::ffff:10.0.0.0/104", "10.0.0.0/8"),
        ("::/0", "::/0"),
        *((junk, "None") for junk in ("10.0.0.0", "10.0.0.0/33", "10.0.0.0/-1", "10.0.0.0/255.0.0.0", "/8")),
    ],
)
def test_networks(text, network):
    assert str(parse_network(text)) == network


def test_ranges_that_overlap_or_touch_are_merged():
    ranges = map(parse_network, ["10.0.1.0/24", "10.0.0.0/24", "10.0.0.128/25", "fd00::/8"])
    assert merge_networks(ranges, 4) == (parse_network("10.0.0.0/23"),)


@settings(derandomize=True, database=None)
@given(st.text("0123456789abcdef.:/ x") | st.ip_addresses().map(str))
def test_what_is_accepted_is_canonical(text):
    address = parse_address(text)
    assert address is None or (ipaddress.ip_address(address) and parse_address(address) == address)
