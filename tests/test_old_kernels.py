"""What is said and done on a kernel that is older than those that the tests run on."""

import os
from types import SimpleNamespace

import pytest

from vipline.errors import Unavailable
from vipline.kernel.host import old_kernel_warning
from vipline_backends.ipvs import wire


@pytest.mark.parametrize(
    ("release", "is_old"),
    [("4.18.0-553.el8_10.x86_64", True), ("5.4.0-216-generic", True), ("5.13.0", False), ("6.1-rc1", False)],
)
def test_a_kernel_below_the_minimum_earns_a_warning(monkeypatch, release, is_old):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(release=release))
    assert (f"Linux {release} is older than 5.13" in (old_kernel_warning() or "")) == is_old


def test_ip_vs_is_loaded_with_modprobe_and_a_failure_says_what_to_do(tmp_path, monkeypatch):
    (tmp_path / "modprobe").write_text('#!/bin/sh\necho "no $1 here" >&2; exit 1\n')
    (tmp_path / "modprobe").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(wire, "_IPVS_GENL_NAME", "ABSENT")
    with pytest.raises(Unavailable, match=r"\(no ip_vs here\): list it in the host's /etc/modules-load.d"):
        wire.Ipvs()
