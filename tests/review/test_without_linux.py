"""The commands that need no kernel, in a Python from which Linux's own modules and names are taken out."""

import subprocess
import sys

import pytest

from support.commands import CHECKOUT
from support.repositories import PLAIN, TYPO, save, under

LIKE_MACOS = """
import asyncio, ctypes, errno, fcntl, os, re, select, selectors, socket, sys, sysconfig, time, urllib.request
sysconfig.get_config_vars()
selectors.DefaultSelector = selectors.PollSelector
for module, names in {
    errno: "ENONET|EREMOTEIO|ENOKEY|EUNATCH|EBADFD",
    fcntl: "F_.ET(PIPE_SZ|SIG|LEASE)",
    os: "O_(PATH|TMPFILE)|eventfd.*|memfd_create|pidfd_open|pipe2|splice|SPLICE_.*|sched_.etaffinity|.etres.id",
    select: "epoll|EPOLL.*",
    socket: "AF_(NETLINK|PACKET)|NETLINK_.*|SOCK_(CLOEXEC|NONBLOCK)|SO_(MARK|P...CRED|DOMAIN|PROTOCOL)|SCM_CREDENTIALS"
    "|IP_(TRANSPARENT|BIND_ADDRESS_NO_PORT)|TCP_(KEEPIDLE|USER_TIMEOUT|INFO|SYNCNT)|MSG_(ERRQUEUE|MORE)",
    time: "CLOCK_BOOTTIME",
}.items():
    for name in [it for it in vars(module) if re.fullmatch(names, it)]:
        delattr(module, name)
sys.modules.update(dict.fromkeys(["iptc", "nftables", "pyroute2", "uvloop"]))
sys.platform = "darwin"
from vipline.cli import main
main()
"""


@pytest.mark.parametrize(
    ("command", "status", "desired"),
    [
        *((f"diff --from main -f branch --proxy-mode {it}", 1, "now refuses") for it in ("nftables", "iptables")),
        *((f"diff --from main -f branch --proxy-mode {it}", 1, "now refuses") for it in ("ipvs", "userspace")),
        ("diff -f main --overlay branch", 1, "now refuses"),
        ("status -f main", 0, "default/web"),
        ("status -f {examples}/lan.yaml", 0, "needs Linux"),
        ("explain default/web -f main", 0, "forward"),
        ("explain shop/web -f {examples}/shop.yaml --source 10.244.0.20", 0, "forward"),
        ("render -f {examples}/shop.yaml", 0, "table ip"),
        ("run -f main", 1, "needs Linux"),
        ("doctor", 2, "needs Linux"),
    ],
)
def test_a_command(tmp_path, command, status, desired):
    save(tmp_path, under("main", PLAIN) | under("branch", TYPO))
    arguments = command.format(examples=CHECKOUT / "examples").split()
    done = subprocess.run([sys.executable, "-c", LIKE_MACOS, *arguments], capture_output=True, text=True, check=False)
    assert (done.returncode, desired in done.stdout + done.stderr) == (status, True), done.stderr
