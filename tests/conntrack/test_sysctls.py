import errno

import pytest

from vipline.config.settings import Settings
from vipline.daemon.conntrack import sysctls
from vipline.daemon.conntrack.sysctls import machine_values, namespace_values, tune_conntrack


@pytest.mark.parametrize(
    ("settings", "cores", "buckets", "expected"),
    [
        (Settings(), 2, 65536, {"max": 131072}),
        (Settings(), 4, 32768, {"max": 131072}),
        (Settings(), 4, 32767, {"max": 131072, "buckets": 32768}),
        (Settings(), 31, 262144, {"max": 1015808}),
        (Settings(), 64, 65536, {"max": 1048576, "buckets": 262144}),
        (Settings(conntrack_min=2097152), 64, 262144, {"max": 2097152, "buckets": 524288}),
        (Settings(conntrack_max_per_core=1000, conntrack_min=0), 3, 65536, {"max": 3000}),
        (Settings(conntrack_max_per_core=0), 64, 1024, {}),
    ],
)
def test_table_size(settings, cores, buckets, expected):
    assert machine_values(settings, cores, buckets) == expected


def test_defaults_set_the_two_tcp_timeouts():
    assert namespace_values(Settings()) == {"tcp_timeout_established": 86400, "tcp_timeout_close_wait": 3600}


def test_zero_leaves_a_setting_alone_and_a_fraction_never_becomes_zero():
    settings = Settings(
        conntrack_tcp_timeout_established=0,
        conntrack_tcp_timeout_close_wait=0,
        conntrack_udp_timeout=0.5,
        conntrack_udp_timeout_stream=180,
        conntrack_tcp_be_liberal=True,
    )
    values = {name: str(value) for name, value in namespace_values(settings).items()}
    assert values == {"udp_timeout": "1", "udp_timeout_stream": "180", "tcp_be_liberal": "1"}


@pytest.fixture
def steps(monkeypatch):
    """What `tune_conntrack` would do to a kernel that has yet to load conntrack."""
    steps = []
    monkeypatch.setattr(sysctls, "read_sysctl", lambda name: 1024 if "load" in steps else None)
    monkeypatch.setattr(sysctls, "load_conntrack", lambda: steps.append("load"))
    monkeypatch.setattr(sysctls, "set_sysctl", lambda name, _: steps.append(name.split("conntrack_")[1]))
    return steps


@pytest.mark.parametrize(("initial", "machine_wide"), [(True, ["max", "buckets"]), (False, [])])
def test_only_the_initial_namespace_sizes_the_table(monkeypatch, steps, initial, machine_wide):
    monkeypatch.setattr(sysctls, "in_initial_namespace", lambda: initial)
    tune_conntrack(Settings())
    assert steps == ["load", "tcp_timeout_established", "tcp_timeout_close_wait", *machine_wide]


def test_a_kernel_without_conntrack_gets_one_warning(monkeypatch, steps, caplog):
    def refuse():
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(sysctls, "load_conntrack", refuse)
    tune_conntrack(Settings())
    assert steps == []
    assert ["nf_conntrack_netlink" in message for message in caplog.messages] == [True]
