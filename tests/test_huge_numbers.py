"""YAML can spell numbers that no API server would accept, and that MessagePack and the kernel cannot hold."""

import json

import pytest

from support.commands import vipline, write_manifests
from support.manifests import serving
from vipline.config.load import load_settings
from vipline.errors import ConfigError


def test_status_names_a_huge_node_port_and_shows_the_other_services(tmp_path):
    path = tmp_path / "services.json"
    bad = serving("bad", "10.96.0.1", ["10.244.2.31"], node_port=10**30)
    write_manifests(path, bad + serving("good", "10.96.0.2", ["10.244.2.31"]))
    result = vipline("status", "-f", path, "-o", "json")
    assert "nodePort must be from 1 to 65535" in result.stdout
    assert "default/good" in [service["service"] for service in json.loads(result.stdout)["services"]]


@pytest.mark.parametrize("digits", [20, 400])
def test_a_huge_duration_is_refused(digits):
    with pytest.raises(ConfigError, match="too long a duration"):
        load_settings({"--iptables-sync-period": "9" * digits + "h"})
