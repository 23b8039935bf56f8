"""Which packets show that a connection still works."""

import struct

import pytest

from vipline.addresses import pack
from vipline.daemon.healthcheck.overhearing import Progress
from vipline.kernel.packets import ip_packet


@pytest.mark.parametrize(("endpoint", "client"), [("10.0.0.1", "10.0.0.2"), ("fd00::1", "fd00::2")])
@pytest.mark.parametrize(
    ("protocol", "segments", "works"),
    [
        (6, [(1, 10, 5)] * 9, False),
        (6, [(1, 10, 5), (1, 20, 5), (2, 30, 6)], False),
        (6, [(1, 10, 5), (1, 10, 6)], True),
        (6, [(1, it, 5) for it in range(4)], True),
        (17, [(1, 10, 5), (1, 10, 6)], False),
    ],
)
def test_retransmissions_are_no_progress(endpoint, client, protocol, segments, works):
    payloads = [struct.pack("!HHII8x", 80, *it) for it in segments]
    for source, expected in (endpoint, works), (client, False):
        progress = Progress({pack(endpoint)})
        assert (
            any(progress.is_shown_by(ip_packet(pack(source), pack(client), protocol, it)) for it in payloads)
            == expected
        )
