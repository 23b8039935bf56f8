"""A vipline process on the lab's node, fed from a file."""

import contextlib
import itertools
import os
import signal
import subprocess
from typing import NamedTuple

from support.commands import CLUSTER_FLAGS, VIPLINE, vipline, write_manifests
from support.manifests import node, service
from support.waiting import SLOWDOWN, eventually
from vipline.kernel.instance import is_ready


class Mode(NamedTuple):
    name: str
    variant: str = ""

    def __str__(self):
        return "-".join(filter(None, self))

    @property
    def flags(self):
        return [f"--proxy-mode={self.name}", *[f"--iptables-variant={self.variant}"] * bool(self.variant)]


NFTABLES, IPVS, USERSPACE = Mode("nftables"), Mode("ipvs"), Mode("userspace")
IPTABLES_NFT, IPTABLES_LEGACY = Mode("iptables", "nft"), Mode("iptables", "legacy")
MODES = NFTABLES, IPTABLES_NFT, IPTABLES_LEGACY, IPVS, USERSPACE
_serial = itertools.count()


class Proxy:
    def __init__(self, lab, mode, *flags):
        self.lab = lab
        self.mode = mode
        self.process = None
        self.program = VIPLINE
        self.manifests = lab.directory / "manifests.json"
        self._log = lab.directory / f"proxy-{next(_serial)}.log"
        self.flags = [*mode.flags, *CLUSTER_FLAGS, f"--netns={lab.name()}", *flags]
        self.environment = os.environ | {"XTABLES_LOCKFILE": str(lab.directory / "xtables.lock")}
        if not self.manifests.exists():
            self.write()
        lab.callback(self.kill)

    def write(self, *objects):
        """The Node is added unless one is given."""
        has_node = any(obj["kind"] == "Node" for obj in objects)
        write_manifests(self.manifests, objects if has_node else [node(), *objects])

    def launch(self, source=None):
        with self._log.open("w") as log:
            command = [*self.program, "run", "-v=2", *(source or ["-f", self.manifests]), *self.flags]
            self.process = subprocess.Popen(command, stderr=log, env=self.environment)
        return self

    def start(self, source=None):
        self.launch(source)
        self._await(lambda: is_ready(self.lab.name()))
        return self

    def serve(self, *objects):
        """Returns once the kernel has them. A Service that only earns a warning tells when that is."""
        marker = f"marker-{next(_serial)}:"
        self.write(*objects, service(marker[:-1]))
        self._await(lambda: "synced" in self.log().partition(marker)[2])

    def _await(self, condition):
        eventually(lambda: condition() or self.process.poll() is not None, seconds=30)
        assert self.process.poll() is None, self.log()

    def log(self):
        return self._log.read_text()

    def command(self, *words):
        return vipline(*words, "-f", self.manifests, *self.flags, env=self.environment)

    def ask(self, *words):
        """Run a command with no flag that names a source or a setting."""
        return vipline(*words, f"--netns={self.lab.name()}", env=self.environment)

    def agrees(self):
        return self.command("diff").stdout.startswith("No changes")

    @contextlib.contextmanager
    def paused(self):
        """So that it cannot repair an edit that is half made."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(10 * SLOWDOWN) == 0, self.log()

    def kill(self):
        if self.process and self.process.poll() is None:
            self.process.kill()
            self.process.wait()
