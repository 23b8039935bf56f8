"""How a table's plan is cut into transactions, and whom a refusal is blamed on."""

import errno

import pytest

from vipline.backend import WriteFailed
from vipline.kernel.nftables.messages import NFT_MSG_DELRULE, NFT_MSG_NEWRULE, Refused, Table
from vipline.model import FrontendKey
from vipline_backends.kit.nft import elements
from vipline_backends.kit.nft.objects import Chain
from vipline_backends.kit.nft.plan import Group, TablePlan
from vipline_backends.kit.nft.statements import ACCEPT, DROP
from vipline_backends.kit.nft.writer import Writer

TABLE = Table(4, "test")
KEYS = [FrontendKey("10.96.0.1", "tcp", port) for port in range(1, 1001)]


class Socket:
    """Takes 8 kB at a time, and refuses with `number` whatever has the bytes `poison`."""

    largest_write = 8192

    def __init__(self, poison=None, number=0):
        self.commits, self._poison, self._number = [], poison, number

    def attempt(self, requests, *, commits):
        assert sum(len(request.payload) for request in requests) <= self.largest_write
        return {
            index: self._number
            for index, request in enumerate(requests)
            if self._poison and self._poison in request.payload
        }

    def commit(self, requests):
        for index, number in self.attempt(requests, commits=True).items():
            raise Refused(number, requests[index])
        self.commits.append(requests)


def load(socket):
    groups = [Group("a/b", key, {}, {"set": [elements.element(elements.pack_key(key))]}) for key in KEYS]
    Writer(socket).load(TablePlan(TABLE, groups=groups))


def test_every_transaction_fits_the_socket_and_none_is_lost():
    load(socket := Socket())
    written = b"".join(request.payload for commit in socket.commits for request in commit)
    assert 3 < len(socket.commits) < 10
    assert all(written.count(elements.pack_key(key)) == 1 for key in KEYS)


@pytest.mark.parametrize(
    ("number", "culprits"), [(errno.EINVAL, [KEYS[700]]), (errno.ENOMEM, []), (errno.ENOENT, []), (errno.EBUSY, [])]
)
def test_only_a_lasting_refusal_is_blamed_on_a_frontend(number, culprits):
    with pytest.raises(WriteFailed) as failure:
        load(Socket(elements.pack_key(KEYS[700]), number))
    assert failure.value.culprits == culprits


def test_a_chain_is_never_seen_half_rewritten():
    items = [(Chain(f"c{number}", ((DROP,),)), Chain(f"c{number}", ((ACCEPT,),) * 7)) for number in range(50)]
    Writer(socket := Socket()).activate(TablePlan(TABLE, items=items))
    kinds = [[request.kind for request in commit] for commit in socket.commits]
    assert len(kinds) > 1
    assert all(kind == [NFT_MSG_DELRULE, *[NFT_MSG_NEWRULE] * 7] * (len(kind) // 8) for kind in kinds)
    assert sum(map(len, kinds)) == 8 * 50
