"""What the demo does and says. `launch` runs it in new namespaces."""

import os
import subprocess
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import yaml

from vipline.demo import cluster
from vipline.kernel.instance import is_ready
from vipline.report import Styled
from vipline.report.terminal import write_text

_REQUESTS = 100
_TIMEOUT_SECONDS = 60


def _say(text: str, style: str = "") -> None:
    write_text(Styled(line, style) for line in text.split("\n"))


def _output(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout


def _write(name: str, annotations: dict[str, str]) -> None:
    Path(name).write_text(yaml.safe_dump_all(cluster.manifests(annotations)))


def _show_answers(answers: Counter[str]) -> None:
    _say(f"\nOf {answers.total()} requests to {cluster.SERVICE_ADDRESS}:80, {answers['failed']} failed. They reached:")
    for name, address in cluster.PODS.items():
        _say(f"  {name:<10}  {address}  {answers[name]:>3}  {'#' * (answers[name] // 2)}".rstrip())


def _show_a_death(name: str) -> None:
    cluster.query(_REQUESTS // 5)  # Only a server that has replied to datagrams before can be found silent.
    cluster.disconnect(name)
    with ThreadPoolExecutor() as beside:
        queries = beside.submit(cluster.query, _REQUESTS)
        _show_answers(cluster.request(_REQUESTS))
        lost = queries.result()
    _say(f"Of {_REQUESTS} UDP queries in 5 s, as DNS makes them, {len(lost)} were lost.")
    _say(f"The last of those was sent after {max(lost, default=0):.1f} s.")


def run_demo(mode: str) -> None:
    if os.getpid() != 1:  # then these are not the namespaces of `launch`
        sys.exit("run this as `vipline demo`")
    cluster.build()
    os.chdir("/run")
    os.environ |= {"XTABLES_LOCKFILE": "/run/xtables.lock"}
    vipline = [sys.executable, "-m", "vipline"]
    flags = [f"--proxy-mode={mode}", f"--cluster-cidr={cluster.POD_RANGE}"]

    def command(*words: str) -> str:
        _say(f"\n$ vipline {' '.join(words)}", "bold")
        # Without a source, the command asks the running proxy, and needs none of its flags.
        whole = [*vipline, *words, *(flags if "-f" in words else ())]
        return _output(*whole)

    def wait_until(condition: Callable[[], bool], proxy: "subprocess.Popen[bytes]") -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if proxy.poll() is not None or time.monotonic() > deadline:
                sys.exit(Path("log").read_text().strip().rpartition("\n")[2])
            time.sleep(0.05)

    def start(*words: str) -> "subprocess.Popen[bytes]":
        _say(f"\n$ vipline {' '.join(['run', '-f', 'shop.yaml', *words])} &", "bold")
        with open("log", "w") as log:
            proxy = subprocess.Popen([*vipline, "run", "-f", "shop.yaml", "-v=2", *flags, *words], stderr=log)
        wait_until(lambda: is_ready(""), proxy)
        return proxy

    _say("A node, a client and three Pods, each in a network namespace of its own.")
    _say("In a rollout, each Pod in turn closes its port while it is still called ready.")
    _write("shop.yaml", {})
    _say("\nFirst without failover, which is how kube-proxy behaves:")
    with start("--failover=false") as proxy:
        _show_answers(cluster.request_during_rollout(_REQUESTS // 3))
        proxy.terminate()
    _say("\nNow with the default settings:")
    proxy = start()
    _show_answers(cluster.request_during_rollout(_REQUESTS // 3))
    time.sleep(1)  # The proxy has by then seen the last refusals, and soon finds that the port is open again.
    wait_until(lambda: "avoid" not in _output(*vipline, "explain", "shop/web"), proxy)

    _say("\nAn annotation will send a tenth of the connections to the canary. What does it change?")
    _write("canary.yaml", {"vipline/split": "web-canary=10"})
    consequences, _, rules = command("diff", "-f", "canary.yaml").partition("\n\n")
    consequences = textwrap.dedent(consequences)
    _say(f"{consequences}\n[the rules follow]\n{rules.splitlines()[-1]}")
    _say("\n$ mv canary.yaml shop.yaml", "bold")
    os.replace("canary.yaml", "shop.yaml")
    wait_until(lambda: "10%" in _output(*vipline, "explain", "shop/web"), proxy)
    _show_answers(cluster.request(_REQUESTS))

    _say("\nNow web-2 falls silent, as if its node had died. The manifests still call it ready.")
    _show_a_death("web-2")
    wait_until(lambda: "avoid" in _output(*vipline, "explain", "shop/web"), proxy)
    _say(command("explain", f"{cluster.SERVICE_ADDRESS}:80", "--source", "10.244.0.20").rstrip())
    proxy.terminate()
    proxy.wait()


if __name__ == "__main__":
    try:
        run_demo(sys.argv[1])
    except (KeyboardInterrupt, click.exceptions.Exit):
        sys.exit(1)
