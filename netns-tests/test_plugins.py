"""Backends from other packages."""

import json
import os
import subprocess
import sys

import pytest

from lab.network import V4
from lab.proxy import NFTABLES, Mode
from support.commands import CHECKOUT
from support.manifests import serving

WEB = serving("web", "10.96.0.1", [V4.r])
WITH_OPTIONS = """
from vipline_tiny import TinyBackend

class It(TinyBackend):
    option_defaults = {"extra.lanes": 1, "extra.name": "plain"}

    def unsupported(self, frontend):
        return f"{self.backend_option('extra.lanes') + 1} {self.backend_option('extra.name')}"
"""


def install(directory, source):
    """Make a package with the backend `extra`, and return the environment in which it is found."""
    (directory / "extra-0.dist-info").mkdir()
    (directory / "extra-0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 0\n")
    (directory / "extra-0.dist-info/entry_points.txt").write_text("[vipline.backends]\nextra = extra:It\n")
    (directory / "extra.py").write_text(source)
    return {"PYTHONPATH": f"{directory}:{CHECKOUT}/examples/backend"}


@pytest.fixture
def tiny(tmp_path):
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path
    subprocess.run([*pip, CHECKOUT / "examples/backend"], check=True)
    return {"PYTHONPATH": str(tmp_path)}


def test_an_outside_backend_runs_through_its_entry_point_and_is_cleaned_up_after(lab, tiny):
    proxy, successor = lab.proxy(Mode("tiny")), lab.proxy(NFTABLES)
    proxy.environment |= tiny
    proxy.start()
    for address in V4.r, V4.s:
        proxy.serve(
            *serving("web", "10.96.0.1", [address]), *serving("exposed", "10.96.0.2", [address], node_port=30080)
        )
        assert lab.reached("10.96.0.1") == {address}
    assert "0.0.0.0:30080/tcp is rejected: tiny mode" in proxy.log()
    proxy.stop()
    successor.environment |= tiny
    assert successor.command("run", "--once").returncode == 0
    assert "tiny" not in lab.kernel_state()


def test_the_suite_tells_a_backends_author_what_it_lacks(tiny):
    chosen = "test_a_terminal_pod_gets_nothing or test_a_large_pool_is_used_whole or test_a_second_instance"
    command = [sys.executable, "-m", "pytest", "netns-tests", "--backend=tiny", "-p", "no:cacheprovider", "-k", chosen]
    output = subprocess.run(command, cwd=CHECKOUT, env=os.environ | tiny, capture_output=True, text=True).stdout
    assert "FAILED netns-tests/test_traffic.py::test_a_large_pool_is_used_whole[tiny]" in output
    assert "1 failed, 1 passed" in output


@pytest.mark.parametrize(
    "source",
    [
        "raise RuntimeError('on import')",
        "import sys; sys.exit(3)",
        "from vipline_tiny import TinyBackend\nclass It(TinyBackend):\n    def cleanup(self): 1 / 0",
    ],
    ids=["import", "exit", "cleanup"],
)
def test_a_broken_backend_that_is_not_in_use_is_logged_and_passed_over(lab, tmp_path, source):
    lab.sh("nft 'add table ip kube-proxy; add chain ip kube-proxy left-by-kube-proxy'")
    proxy = lab.proxy(NFTABLES)
    proxy.environment |= install(tmp_path, source)
    proxy.start().serve(*WEB)
    assert lab.reached("10.96.0.1") == {V4.r}
    assert proxy.log().count("the backend of mode extra is broken, and is skipped") == 1
    assert "left-by-kube-proxy" not in lab.kernel_state()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "is rejected: 2 plain"),
        (["extra.lanes=4", "extra.name=a,b=c"], "is rejected: 5 a,b=c"),
        (["extra.lanes=many"], "error: --backend-option extra.lanes: 'many' is not of type int"),
        (["extra.lane=4"], "extra.lane is unknown: that backend takes extra.lanes, extra.name"),
        (["extro.lanes=4"], "no backend of mode 'extro' is installed"),
        (["lanes"], "is not MODE.NAME=VALUE"),
    ],
)
def test_a_backend_takes_settings_of_its_own(lab, tmp_path, options, expected):
    proxy = lab.proxy(Mode("extra"), *(f"--backend-option={option}" for option in options))
    proxy.environment |= install(tmp_path, WITH_OPTIONS)
    proxy.write(*WEB)
    assert expected in proxy.command("render").stderr


@pytest.mark.parametrize("footprint", ["TinyBackend.footprint", "None"])
def test_doctor_never_offers_to_delete_a_backends_own_rule(lab, tmp_path, footprint):
    source = f"""
from vipline_tiny import TinyBackend
class It(TinyBackend):
    footprint = {footprint}
"""
    proxy = lab.proxy(Mode("extra"))
    proxy.environment |= install(tmp_path, source)
    proxy.start().serve(*WEB)
    diagnosis = json.loads(proxy.ask("doctor", "-o", "json").stdout)
    assert diagnosis["findings"] == []
    assert any("does not say what it owns" in note["text"] for note in diagnosis["notes"]) == (footprint == "None")
