"""The benchmark works, at a small size. No time is asserted."""

import json
import os
import subprocess
import sys

from lab.kubernetes import install
from support.commands import CHECKOUT


def bench(*words):
    environment = os.environ | {"PYTHONPATH": "tools:tests:netns-tests"}
    command = [sys.executable, "-m", "benchmark", *map(str, words)]
    return list(map(json.loads, subprocess.check_output(command, cwd=CHECKOUT, env=environment).splitlines()))


def test_compare_measures_both_proxies_and_draws(tmp_path):
    install()
    rows = bench("compare", "--services=20", "--changes=2", "--timeout=60", "--plot", tmp_path / "plot.svg")
    assert [(row["proxy"], "change_median_ms" in row) for row in rows] == [
        ("vipline:nftables", True),
        ("kube-proxy:nftables", True),
    ]
    assert "kube-proxy, nftables" in (tmp_path / "plot.svg").read_text()


def test_scale_and_relay_give_their_rows():
    rows = bench(
        "scale", "nftables:30x3:mixed", "nftables:1x20", "nftables:30x3:hashed", "--changes=2", "--seconds=0.2"
    )
    assert [row.keys() >= {"start_s", "restart_s", "diff_s"} for row in rows] == [True, True, True]
    measures = [row["measure"] for row in bench("relay", "--seconds=0.1")]
    assert measures == ["gigabits_per_s", "connections_per_s", "cpu_us_per_connection"]


def test_disturbed_strands_its_flows_and_sees_the_repairs():
    rows = bench("disturbed", "--services=30", "--flows=200", "--changes=2")
    assert [row["deleted"] for row in rows if "deleted" in row] == [200]
    assert [row["lost"] for row in rows if row.get("repair_s") is not None] == ["one frontend", "everything"]


def test_herd_lists_once_for_each_client():
    row, events = bench("herd", "--clients=20", "--services=30", "--outage=0.5")
    assert (row["slice_lists_each"], row["requests_each"] <= 12) == (1, True)
    assert 1 <= events["event_requests"] <= events["event_requests_after_a_restart"] <= 4


def test_busy_node_sees_the_takeover_end_and_no_second_read():
    firewall, takeover = bench("busy-node", "--services=30", "--changes=2")
    assert (firewall["full_syncs"], takeover["full_syncs"]) == (1, 1)
    assert None not in (firewall["restart_s"], takeover["unhook_s"], takeover["removal_s"])
