"""The lease, under which our nat chains go before other programs'.

A Service must win over a host port (CVE-2019-9946), and network plug-ins expect to see the translated address. But a
table that went first for ever would beat kube-proxy after a rollback. So the early chains act only while a set with a
timeout has its elements, and only a running proxy renews those.
"""

import logging
import threading
from collections.abc import Iterable

from vipline.addresses import FAMILIES
from vipline.kernel.netlink import attribute, string
from vipline.kernel.nftables import messages
from vipline.kernel.nftables.expressions import pack_value
from vipline.kernel.nftables.messages import Nftables, Request, Table
from vipline.model import PROTOCOL_NUMBERS
from vipline_backends.kit.nft import datatypes, elements, requests, values
from vipline_backends.kit.nft.objects import Set
from vipline_backends.kit.nft.statements import InSet

log = logging.getLogger(__name__)

LEASE = Set("lease", (datatypes.PROTOCOL,), size=256)
IS_HELD = InSet(values.L4PROTO, LEASE.name)
# Long enough for a restart or an image pull, and short enough to bound a rollback that leaves our table behind.
SECONDS = 130
# Each renewal is a commit, which interrupts other programs' listings. Looking is free of that.
_RENEWAL_SECONDS, _LOOK_SECONDS = 30, 1.0


def seconds_left(nftables: Nftables, table: Table) -> float:
    listed = map(elements.fields_of, nftables.changing_elements(table, LEASE.name))
    left = [int.from_bytes(it.get(elements.NFTA_SET_ELEM_EXPIRATION, b"")) / 1000 for it in listed]
    return min(left) if len(left) == len(PROTOCOL_NUMBERS) else 0


def renew(nftables: Nftables, table: Table) -> None:
    """Before Linux 6.12, adding an element again leaves its timeout as it is. So the set is flushed first."""
    timeout = attribute(elements.NFTA_SET_ELEM_TIMEOUT, (1000 * SECONDS).to_bytes(8))
    keys = (pack_value(bytes([number])) for number in PROTOCOL_NUMBERS.values())
    added = [attribute(messages.NFTA_LIST_ELEM, attribute(elements.NFTA_SET_ELEM_KEY, key) + timeout) for key in keys]
    flush = Request(messages.NFT_MSG_DELSETELEM, 0, _header(table))
    nftables.commit([flush, *requests.change_elements(table, (), [{LEASE.name: added}])])


def is_renewal(table: Table, kind: int, payload: bytes) -> bool:
    """Whether a notification is about the lease's elements, which time changes, and which are never drift."""
    is_about_elements = kind in (messages.NFT_MSG_NEWSETELEM, messages.NFT_MSG_DELSETELEM)
    return is_about_elements and payload.startswith(_header(table)[messages.NFGENMSG_SIZE :], messages.NFGENMSG_SIZE)


def _header(table: Table) -> bytes:
    return table.header() + string(messages.NFTA_SET_ELEM_LIST_SET, LEASE.name)


def lapsed(table_name: str) -> list[Table]:
    """The tables of this name that have no lease now."""
    with Nftables() as nftables:
        return [table for table in messages.existing_tables(table_name) if not seconds_left(nftables, table)]


class Keeper:
    """Renews leases on a thread of its own, so that neither the API server nor a long sync can make one lapse."""

    def __init__(self, table_names: Iterable[str]) -> None:
        self._tables = [Table(family, name) for name in table_names for family in FAMILIES]
        self._nftables, self._stopping = Nftables(), threading.Event()
        self._failing: set[Table] = set()
        # Whoever holds this keeps renewals out, for as long as one commit takes.
        self.pause = threading.Lock()
        self._renew_due()
        self._thread = threading.Thread(target=self._run, name="lease", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(_LOOK_SECONDS)

    def _run(self) -> None:
        with self._nftables:
            while not self._stopping.wait(_LOOK_SECONDS):
                self._renew_due()

    def _renew_due(self) -> None:
        for table in self._tables:
            try:
                is_due = seconds_left(self._nftables, table) <= SECONDS - _RENEWAL_SECONDS
                if is_due and self._has_lease_set(table):
                    with self.pause:
                        renew(self._nftables, table)
                self._failing.discard(table)
            except FileNotFoundError:
                pass  # There is no table yet, or it is of an earlier layout.
            except OSError as error:
                if table not in self._failing:
                    log.error("cannot renew the lease of table %s, so a host port may take Services: %s", table, error)
                self._failing.add(table)

    def _has_lease_set(self, table: Table) -> bool:
        """Asked first, because the kernel makes a transaction that fails wait for an RCU grace period."""
        return bool(list(self._nftables.request(messages.NFT_MSG_GETSET, 0, _header(table))))
