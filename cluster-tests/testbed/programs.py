"""The programs that the cluster and the tests of deploy/ need. They are kept under .cache, and never installed."""

import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from lab import kubernetes
from support.commands import CHECKOUT
from support.waiting import require
from testbed.processes import run

CACHE = CHECKOUT / ".cache"
CLIENTS, DEBIAN = CACHE / f"cluster-clients-{kubernetes.VERSION}", CACHE / "cluster-debian"
DIRECTORIES = {"kubernetes": kubernetes.PREFIX, "clients": CLIENTS, "debian": DEBIAN}


def install():
    kubernetes.install()
    helm()
    promtool()


def helm():
    return once(CLIENTS, _from_conda_forge) / "bin/helm"


def promtool():
    return once(DEBIAN, _from_debian) / "usr/bin/promtool"


def once(directory, fill):
    CACHE.mkdir(exist_ok=True)
    with open(f"{directory}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / "complete").exists():
            shutil.rmtree(directory, ignore_errors=True)
            fill(directory)
            (directory / "complete").touch()
    return directory


def _from_conda_forge(directory):
    require(shutil.which("micromamba"), "micromamba is needed to install kubectl, helm and CoreDNS")
    packages = f"kubernetes-client={kubernetes.VERSION}", "kubernetes-helm", "coredns"
    run("micromamba", "create", "--quiet", "--yes", "--prefix", directory, "--channel", "conda-forge", *packages)


def _from_debian(directory):
    """Installing containerd or prometheus would start a service, so they are only unpacked."""
    if os.geteuid() == 0:
        run("apt-get", "update", "-qq")
    with tempfile.TemporaryDirectory() as scratch:
        packages = "containerd", "containernetworking-plugins", "prometheus"
        run("env", f"--chdir={scratch}", "apt-get", "download", *packages)
        for archive in Path(scratch).glob("*.deb"):
            run("dpkg-deb", "--extract", archive, directory)
