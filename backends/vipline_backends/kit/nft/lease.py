"""The lease, under which our nat chains go before other programs'.

A Service must win over a host port (CVE-2019-9946), and network plug-ins expect to see the translated address. But a
table that went first for ever would beat kube-proxy after a rollback. So the early chains act only while a set with a
timeout has its elements, and only a running proxy renews those.
"""

import logging
import threading
from collections.abc import Callable, Iterable

from vipline.addresses import FAMILIES
from vipline.kernel.netlink import attribute, string
from vipline.kernel.nftables import messages
from vipline.kernel.nftables.messages import Nftables, Request, Table
from vipline.model import PROTOCOL_NUMBERS
from vipline_backends.kit.nft import datatypes, elements, requests, values
from vipline_backends.kit.nft.objects import Set
from vipline_backends.kit.nft.statements import InSet

log = logging.getLogger(__name__)

LEASE = Set("lease", (datatypes.PROTOCOL,), size=256)
IS_HELD = InSet(values.L4PROTO, LEASE.name)
# The kubelet waits up to 300 s before it restarts a crashing container, and the lease must outlast that.
SECONDS = 420
# After a clean stop the lease need only cover a restart or an image pull. It also delays a rollback to kube-proxy.
SECONDS_AFTER_STOP = 120
# Each renewal is a commit, which interrupts other programs' listings. Reading the lease does not.
_RENEWAL_SECONDS = 30
_POLL_SECONDS = 1.0


def seconds_left(nftables: Nftables, table: Table) -> float:
    listed = map(elements.fields_of, nftables.changing_elements(table, LEASE.name))
    left = [int.from_bytes(fields.get(elements.NFTA_SET_ELEM_EXPIRATION, b"")) / 1000 for fields in listed]
    return min(left) if len(left) == len(PROTOCOL_NUMBERS) else 0


def renew(nftables: Nftables, table: Table, seconds: int = SECONDS) -> None:
    """Flush and refill the set. Before Linux 6.12, adding an element again does not renew its timeout."""
    timeout = attribute(elements.NFTA_SET_ELEM_TIMEOUT, (1000 * seconds).to_bytes(8))
    added = [elements.protocol_element(number, timeout) for number in PROTOCOL_NUMBERS.values()]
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


class LeaseRenewer:
    """Renews leases on a thread of its own, so that neither the API server nor a long sync can make one lapse."""

    def __init__(self, table_names: Iterable[str]) -> None:
        self._tables = [Table(family, name) for name in table_names for family in FAMILIES]
        self._nftables = Nftables()
        self._stopping = threading.Event()
        self._failing: set[Table] = set()
        # Hold this lock to delay renewals for the length of one commit.
        self.pause = threading.Lock()
        self._shorten = False
        self._update_each(self._renew_if_due)
        self._thread = threading.Thread(target=self._run, name="lease", daemon=True)
        self._thread.start()

    def close(self, *, shorten: bool = False) -> None:
        self._shorten = shorten
        self._stopping.set()
        self._thread.join(_POLL_SECONDS)

    def _run(self) -> None:
        with self._nftables:
            while not self._stopping.wait(_POLL_SECONDS):
                self._update_each(self._renew_if_due)
            if self._shorten:
                self._update_each(self._shorten_lease)

    def _update_each(self, update: Callable[[Table], None]) -> None:
        """No error may end the thread. Each is logged once, until that table's lease has been updated again."""
        for table in self._tables:
            try:
                update(table)
                self._failing.discard(table)
            except FileNotFoundError:
                pass  # There is no table yet, or it is of an earlier layout.
            except Exception as error:
                if table not in self._failing:
                    message = "cannot update the lease of table %s, so a hostPort may take a Service's traffic: %s"
                    log.error(message, table, error, exc_info=not isinstance(error, OSError))
                self._failing.add(table)

    def _renew_if_due(self, table: Table) -> None:
        if seconds_left(self._nftables, table) <= SECONDS - _RENEWAL_SECONDS and self._has_lease_set(table):
            with self.pause:
                renew(self._nftables, table)

    def _shorten_lease(self, table: Table) -> None:
        if seconds_left(self._nftables, table) > SECONDS_AFTER_STOP:
            renew(self._nftables, table, SECONDS_AFTER_STOP)

    def _has_lease_set(self, table: Table) -> bool:
        """Check before writing, because a transaction that fails waits for an RCU grace period."""
        return bool(list(self._nftables.request(messages.NFT_MSG_GETSET, 0, _header(table))))
