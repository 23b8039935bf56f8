"""The thread that renews the lease of the nftables tables."""

from unittest.mock import MagicMock

from support.waiting import eventually
from vipline_backends.kit.nft import lease


def test_an_unexpected_error_is_logged_once_and_renewals_go_on(monkeypatch, caplog):
    failures, renewed = [ValueError("odd reply")] * 6, set()

    def seconds_left(*_):
        if failures:
            raise failures.pop()
        return 0

    monkeypatch.setattr(lease, "Nftables", MagicMock)
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(lease, "seconds_left", seconds_left)
    monkeypatch.setattr(lease, "renew", lambda _, table: renewed.add(str(table)))
    monkeypatch.setattr(lease.LeaseRenewer, "_has_lease_set", lambda *_: True)
    renewer = lease.LeaseRenewer(["vipline"])
    try:
        eventually(lambda: renewed, {"ip vipline", "ip6 vipline"})
    finally:
        renewer.close()
    assert [record.message.rpartition(": ")[2] for record in caplog.records] == ["odd reply"] * 2
