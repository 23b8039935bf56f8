"""Carrying session affinity across from layout 1, which kept a client's endpoint in two maps."""

import logging
import time

from vipline.kernel.netlink import attribute
from vipline.kernel.nftables.messages import Nftables, Table
from vipline_backends.kit.nft import affinity, elements, requests
from vipline_backends.kit.nft.objects import Set
from vipline_backends.kit.nft.plan import TablePlan

log = logging.getLogger(__name__)

_ADDRESSES = "affinity-addresses"
_PORTS = "affinity-ports"
_COPIED_AT_ONCE = 500
_ATTEMPTS = 3
# No change is applied meanwhile, so maps that took longer than this to copy are not copied twice.
_SECOND_COPY_SECONDS = 2.0


class AffinityUpgrade:
    """Copies the affinity entries. It runs before the hooks are swapped, and again after for new clients."""

    def __init__(self, nftables: Nftables) -> None:
        self._nftables = nftables
        self._copied: dict[Table, set[bytes]] = {}
        self._slow: set[Table] = set()

    def __call__(self, plan: TablePlan) -> None:
        table = plan.table
        leaves_layout_1 = any(isinstance(old, Set) and old.name == _ADDRESSES for old, _ in plan.items)
        if not leaves_layout_1 or affinity.AFFINITY not in plan.sets or table in self._slow:
            return
        started = time.monotonic()
        copied = self._copied.setdefault(table, set())
        ports = {
            elements.key_of(packed): elements.value_of(packed)
            for packed in self._nftables.changing_elements(table, _PORTS)
        }
        converted = []
        for packed in self._nftables.changing_elements(table, _ADDRESSES):
            if (key := elements.key_of(packed)) in ports and key not in copied:
                copied.add(key)
                converted.append(_converted(table, packed, ports[key]))
        for start in range(0, len(converted), _COPIED_AT_ONCE):
            self._add(table, converted[start : start + _COPIED_AT_ONCE])
        if time.monotonic() - started > _SECOND_COPY_SECONDS:
            self._slow.add(table)
        if converted:
            log.info("carried the affinity of %d IPv%d client(s) over from layout 1", len(converted), table.family)

    def _add(self, table: Table, converted: list[bytes]) -> None:
        """A client that the new rules have already remembered is refused, which undoes its whole batch."""
        batch = [requests.change_elements(table, (), [{affinity.AFFINITY: [element]}])[0] for element in converted]
        for _ in range(_ATTEMPTS):
            failures = self._nftables.attempt(batch, commits=True)
            batch = [request for index, request in enumerate(batch) if index not in failures]
            if not failures or not batch:
                return


def _converted(table: Table, address_element: bytes, port: bytes) -> bytes:
    key = elements.key_of(address_element)
    fields = elements.fields_of(address_element)
    endpoint = elements.value_of(address_element) + port.ljust(4, b"\0")
    kinds = elements.NFTA_SET_ELEM_TIMEOUT, elements.NFTA_SET_ELEM_EXPIRATION
    times = b"".join(attribute(kind, fields[kind]) for kind in kinds if kind in fields)
    new_key = affinity.client_key(table.family, key[:-4], key[-4:])
    return elements.element(new_key, elements.value(affinity.endpoint_hash(endpoint)) + times)
