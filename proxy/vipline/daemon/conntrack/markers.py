"""Remembering a deleted UDP frontend in the kernel until its flows have been ended.

Once the rule of a node port or an external address is gone, nothing tells its flows from a host port's. If we were
killed at that moment, the next start could not end them. So before the rule goes we add a *marker*: a conntrack
entry that names the frontend, and that no packet can create or match. The sweep that ends the flows deletes it.

Conntrack is the one place that serves every backend, needs no writable directory, and is emptied with the flows.
"""

import errno
import logging
import os
import socket
from collections.abc import Collection, Sequence

from vipline.addresses import pack, unpack
from vipline.kernel.conntrack.entries import (
    CTA_STATUS,
    CTA_TIMEOUT,
    CTA_TUPLE_ORIG,
    CTA_TUPLE_REPLY,
    IPS_ASSURED,
    IPS_CONFIRMED,
    IPS_SEEN_REPLY,
    Peer,
    Route,
    header,
    tuple_attribute,
)
from vipline.kernel.conntrack.table import IPCTNL_MSG_CT_NEW
from vipline.kernel.netlink import NETLINK_NETFILTER, NLM_F_CREATE, Netlink, attribute, message
from vipline.model import FrontendKey

log = logging.getLogger(__name__)

# Both of a marker's tuples go from the unspecified address to the frontend: one from port 0, and one from this port.
_MARKER_PORT = 118
_LIFETIME_SECONDS = 24 * 3600
_MARKERS_PER_CALL = 500


def mark_deleted(keys: Collection[FrontendKey]) -> None:
    """Add a marker for each frontend. A failure is only logged, so that the rules are still removed."""
    try:
        write_entries([_creation(key) for key in keys])
    except OSError as error:
        log.warning("cannot record deleted UDP frontends (%s): a restart now would leave their stale flows", error)


def _creation(key: FrontendKey) -> bytes:
    frontend = pack(key.address), key.port
    nowhere = bytes(len(frontend[0]))
    return entry_creation(((nowhere, 0), frontend), ((nowhere, _MARKER_PORT), frontend), _LIFETIME_SECONDS)


def entry_creation(original: tuple[Peer, Peer], reply: tuple[Peer, Peer], seconds: int) -> bytes:
    """The request that adds a UDP entry with these sources and destinations, or renews it."""
    payload = (
        header(4 if len(original[0][0]) == 4 else 6)
        + tuple_attribute(CTA_TUPLE_ORIG, socket.IPPROTO_UDP, *original)
        + tuple_attribute(CTA_TUPLE_REPLY, socket.IPPROTO_UDP, *reply)
        + attribute(CTA_TIMEOUT, seconds.to_bytes(4))
        # The kernel evicts no assured entry when its table is full.
        + attribute(CTA_STATUS, (IPS_CONFIRMED | IPS_SEEN_REPLY | IPS_ASSURED).to_bytes(4))
    )
    return message(IPCTNL_MSG_CT_NEW, NLM_F_CREATE, payload)


def write_entries(requests: Sequence[bytes]) -> None:
    """Send creations and deletions of entries. An entry that already exists, or is already gone, is no error."""
    if not requests:
        return
    with Netlink(NETLINK_NETFILTER) as netlink:
        for start in range(0, len(requests), _MARKERS_PER_CALL):
            for number in netlink.write(b"".join(requests[start : start + _MARKERS_PER_CALL])).values():
                if number not in (errno.EEXIST, errno.ENOENT):
                    raise OSError(number, os.strerror(number))


def marked_frontend(route: Route) -> FrontendKey | None:
    """The frontend that an entry with this route marks, or None for a real flow."""
    if route[3] != _MARKER_PORT or any(route[2]):
        return None
    return FrontendKey(unpack(route[0]), "udp", route[1])
