"""Frontends share chains, so that the map of shapes stays small whatever tenants ask for."""

import random
from ipaddress import ip_network

from vipline_backends.kit.nft.shapes import prefix_lengths, sources_chain_name


def test_source_ranges_of_many_lengths_make_few_shapes():
    chance = random.Random(1)
    by_name = {}
    for _ in range(2000):
        asked = chance.sample(range(1, 33), chance.randint(3, 8))
        lengths = prefix_lengths(ip_network(("0.0.0.0", length)) for length in asked)
        assert set(asked) <= set(lengths) <= set(range(1, 33))
        assert by_name.setdefault(sources_chain_name(lengths), lengths) == lengths
    assert len(by_name) <= 10


def test_the_usual_source_ranges_cost_a_lookup_for_each_length():
    assert prefix_lengths(map(ip_network, ["10.0.0.0/8", "192.0.2.1/32", "192.0.2.9/32"])) == (8, 32)
