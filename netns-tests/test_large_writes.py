"""A large write stops listening to nftables for its commits, and must still learn of another program's."""

from contextlib import closing

import pytest

from vipline.kernel.nftables.messages import Nftables, Table
from vipline_backends.kit.nft import requests
from vipline_backends.kit.nft.monitor import Monitor


@pytest.mark.parametrize("is_disturbed", [False, True])
def test_a_commit_of_another_program_is_noticed_while_unsubscribed(lab, is_disturbed):
    with lab.inside(), Nftables() as writer, closing(Monitor(writer, lambda *_: True)) as monitor:
        with monitor.unsubscribed():
            writer.commit([requests.new_table(Table(4, "ours"))])
            if is_disturbed:
                lab.sh("nft delete table ip ours")
        assert monitor.saw_changes() == is_disturbed
        lab.sh("nft add table ip later")
        assert monitor.saw_changes()


def test_beside_a_busy_program_it_keeps_listening_and_needs_no_read(lab):
    with lab.inside(), Nftables() as writer, closing(Monitor(writer, lambda *_: False)) as monitor:
        lab.sh("nft add table ip theirs")
        with monitor.unsubscribed():
            writer.commit([requests.new_table(Table(4, "ours"))])
            lab.sh("nft delete table ip theirs")
        assert not monitor.saw_changes()


def test_our_own_commits_are_filtered_out_and_other_programs_are_not(lab):
    with lab.inside(), Nftables() as writer, closing(Monitor(writer, lambda *_: True)) as monitor:
        writer.commit([requests.new_table(Table(4, "ours"))])
        assert not monitor.saw_changes()
        lab.sh("nft add table ip theirs")
        assert monitor.saw_changes()
