"""`tools/conformance`. It runs twice: to build the tests, and then beside the cluster."""

import os
import re
import subprocess
import sys

from conformance import build
from runbook import follow, shell
from support.commands import CHECKOUT
from testbed import IS_DUAL_STACK, NODES, ROOT, programs

_INSIDE = "--inside"
_FOCUS = r"\[sig-network\] (Services|Networking|Conntrack|DNS should provide DNS for (the cluster|services))"
if IS_DUAL_STACK:
    _FOCUS += "|Services Secondary IP Family"
_LEFT_OUT = {
    "they restart or log in to nodes": r"\[Disruptive\]|\[Serial\]|up and down|Privileged",
    "they need a cloud": r"Provider:|[lL]oad ?[bB]alancer|ESIPP|change the type and ports",
    "they need SCTP sockets or the internet": r"\[Feature:(SCTP|Networking-)",
    "its image is not built here": "74839",
    "they test the API server of 1.20, and no proxy": "static URL|out-of-range",
}


def run_tests(mode, focus=_FOCUS):
    shell(f"""k get configmap kube-proxy -o yaml | sed 's/^    mode: ""$/    mode: {mode}/' | k replace -f -""")
    follow("Roll out")
    choice = f"-focus={focus}", f"-skip={'|'.join(_LEFT_OUT.values())}"
    ginkgo = (
        build.DIRECTORY / "ginkgo",
        "-noColor",
        "-nodes=6",
        "-timeout=1h",
        *choice,
        build.DIRECTORY / "network.test",
    )
    flags = (
        *(f"--kubeconfig={ROOT}/admin.conf", f"--kubectl-path={ROOT}/clients/bin/kubectl", "--provider=skeleton"),
        *(f"--num-nodes={len(NODES)}", "--e2e-verify-service-account=false", "--dump-logs-on-failure=false"),
    )
    environment = os.environ | {"KUBE_TEST_REPO_LIST": str(build.DIRECTORY / "registries.yaml")}
    path = programs.CACHE / f"conformance-{mode}.log"
    with path.open("w") as log:
        status = subprocess.call([*ginkgo, "--", *flags], env=environment, stdout=log, stderr=log)
        proxies = "--namespace=kube-system", "--selector=k8s-app=kube-proxy"
        subprocess.call(["kubectl", "logs", *proxies, "--tail=-1", "--prefix"], stdout=log, stderr=log)
    verdicts = re.findall(r"(?m)^(?:\[Fail\]|\[Panic|SUCCESS! --|FAIL! --).*", path.read_text(errors="replace"))
    print(*verdicts, f"The tests' output and the proxies' logs are in {path}.", sep="\n")
    return status


def main(arguments):
    if arguments[:1] == [_INSIDE]:
        return run_tests(*arguments[1:])
    if len(arguments) not in (1, 2) or not arguments[0].isalpha() or os.geteuid():
        return "usage, as root: tools/conformance MODE [FOCUS]"
    build.install()
    command = CHECKOUT / "tools/cluster", sys.executable, "-m", "conformance", _INSIDE, *arguments
    return os.execve(command[0], command, os.environ | {"CLUSTER_IMAGES": " ".join(build.IMAGES)})


sys.exit(main(sys.argv[1:]))
