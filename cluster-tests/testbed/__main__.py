"""`tools/cluster`. It runs twice: to prepare, and then as process 1 of the cluster's namespaces."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testbed import NODES, ROOT, control_plane, images, network, nodes, programs
from testbed.processes import run

_INSIDE = "--inside"


def prepare_and_enter(command):
    started = time.monotonic()
    programs.install()
    with tempfile.TemporaryDirectory(prefix="cluster-", dir=programs.CACHE) as state:
        images.build(Path(state))
        print(f"The programs and images were ready in {time.monotonic() - started:.0f} s.", file=sys.stderr)
        # When process 1 of a PID namespace ends, the kernel ends all the others, so nothing can be left running.
        unshare = "unshare", "--mount", "--net", "--pid", "--kill-child", "--mount-proc"
        return subprocess.call([*unshare, sys.executable, "-m", "testbed", _INSIDE, state, *command])


def mount_directories(state):
    """A node's root may be unable to reach the checkout, so all that it needs appears under ROOT."""
    run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", "/run")
    os.chmod(state, 0o755)
    run("mount", "--bind", "--mkdir", state, ROOT)
    for name, directory in programs.DIRECTORIES.items():
        run("mount", "--bind", "--read-only", "--mkdir", directory, ROOT / name)
    # kube-proxy's Pod mounts /lib/modules, and kubeadm reads /etc/kubernetes. The machine's own stay unchanged.
    for parent, child in ("/usr/lib", "modules"), ("/etc", "kubernetes"):
        added = ROOT / "added" / child
        (added / child).mkdir(parents=True)
        run("mount", "-t", "overlay", "-o", f"lowerdir={added}:{parent}", "overlay", parent)
    run("mount", "-t", "tmpfs", "tmpfs", "/etc/kubernetes")
    for name in "bin", "logs":
        (ROOT / name).mkdir()


def start_and_run(state, command):
    started = time.monotonic()
    mount_directories(state)
    path = f"{ROOT}/bin:{ROOT}/clients/bin:{ROOT}/kubernetes/bin:{os.environ['PATH']}"
    os.environ.update(PATH=path, KUBECONFIG=f"{ROOT}/admin.conf", KUBECACHEDIR=f"{ROOT}/kubectl-cache")
    run("bash", "-ec", network.of_control_plane())
    control_plane.start()
    for node in NODES:
        nodes.start(node)
    control_plane.finish()
    print(f"The cluster came up in {time.monotonic() - started:.0f} s.", file=sys.stderr)
    return subprocess.call(command)


def main(arguments):
    if not arguments or os.geteuid():
        return "usage, as root: tools/cluster COMMAND..."
    os.umask(0o022)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    return start_and_run(arguments[1], arguments[2:]) if arguments[0] == _INSIDE else prepare_and_enter(arguments)


sys.exit(main(sys.argv[1:]))
