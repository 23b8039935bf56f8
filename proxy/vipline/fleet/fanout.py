"""Running one command in many proxies, a few at a time. A node that fails stops nothing."""

import random
import re
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from vipline.errors import Unavailable
from vipline.fleet.discovery import Proxy
from vipline.fleet.kubectl import Kubectl, last_line, wait_for
from vipline.report import Styled, plural
from vipline.report.terminal import progress
from vipline.wording import some

_T = TypeVar("_T")
NO_PROXY = "have no proxy"
KUBE_PROXY = "run kube-proxy"
TOO_OLD = "run a release that is too old for this"
TOO_SLOW = "did not answer in time"
UNREACHABLE = "are unreachable, and may be down"
# runc and crun word a missing program differently.
_NO_COMMAND = re.compile(r"""["`']vipline["`'].*(not found|no such file or directory)""", re.IGNORECASE)
_NOT_UNDERSTOOD = re.compile("No such option|No such command|unexpected extra argument|Missing argument")
_NO_KUBELET = re.compile("error dialing backend|dial tcp .*:10250")
# The API server waits 30 s for a dead node's kubelet. So a node that is this slow is asked for something trivial.
_SUSPECT_SECONDS = 6.0
_PING_SECONDS = 5.0


class NodeUnreachable(Unavailable):
    pass


class NodeCoverage(Struct, rename="camel"):
    """Which nodes a report covers."""

    nodes: int
    answered: list[str]
    # The nodes that were to be asked and gave no answer, under the reason.
    left_out: dict[str, list[str]]
    not_sampled: int

    @property
    def is_complete(self) -> bool:
        """A node without vipline is no failure of the command."""
        return bool(self.answered) and self.left_out.keys() <= {NO_PROXY, KUBE_PROXY, TOO_OLD}

    def text(self) -> Iterator[Styled]:
        for reason, names in self.left_out.items():
            yield Styled(f"Left out, since they {reason}: {node_list(names)}", "yellow")
        sample = f" {self.not_sampled:,} were not asked: --sample=0 asks all." if self.not_sampled else ""
        yield Styled(f"{len(self.answered):,} of {plural(self.nodes, 'node')} answered.{sample}", "dim")


def node_list(nodes: Sequence[str]) -> str:
    return nodes[0] if len(nodes) == 1 else f"{len(nodes):,} nodes ({some(sorted(nodes), 3)})"


class Answers(NamedTuple, Generic[_T]):
    by_node: dict[str, _T]
    coverage: NodeCoverage


@dataclass
class Fleet:
    kubectl: Kubectl
    proxies: Mapping[str, Proxy | None]
    sample: int
    parallel: int
    seconds: float
    seed: float = field(default_factory=random.random)

    def ask(self, words: Sequence[str], read: Callable[[str], _T], nodes: Sequence[str] = ()) -> Answers[_T]:
        """`read` takes the command's JSON. Without `nodes`, a sample is asked."""
        present = [name for name, proxy in self.proxies.items() if proxy]
        # The same sample each time, so that the rounds of --watch can be compared.
        sampler = random.Random(self.seed)
        nodes = sorted(nodes or sampler.sample(present, min(len(present), self.sample or len(present))))
        by_node = dict[str, _T]()
        left_out = defaultdict[str, list[str]](list)
        if absent := sorted(self.proxies.keys() - present):
            left_out[NO_PROXY] = absent

        def ask_one(node: str) -> None:
            try:
                done = self.run(node, *words, others_answer=lambda: bool(by_node))
                by_node[node] = read(done.stdout)
            except NodeUnreachable:
                left_out[UNREACHABLE].append(node)
            except subprocess.TimeoutExpired:
                left_out[TOO_SLOW].append(node)
            except msgspec.DecodeError:
                left_out[_failure_reason(done.stdout + done.stderr, node, self.proxies[node])].append(node)

        pool = ThreadPoolExecutor(self.parallel)
        try:
            with progress(lambda: f"{len(by_node):,} of {plural(len(nodes), 'node')} have answered"):
                list(pool.map(ask_one, nodes))
        finally:
            pool.shutdown(cancel_futures=True)
        reasons = {reason: sorted(names) for reason, names in sorted(left_out.items())}
        return Answers(
            dict(sorted(by_node.items())),
            NodeCoverage(len(self.proxies), sorted(by_node), reasons, len(present) - len(nodes)),
        )

    def run(
        self, node: str, *words: str, others_answer: Callable[[], bool] = lambda: False
    ) -> "subprocess.CompletedProcess[str]":
        """Give up early on a node that runs nothing while others answer. If none does, the API server is slow."""
        proxy = self.proxies[node]
        assert proxy
        if not proxy.is_reachable:
            raise NodeUnreachable(f"{node} is unreachable: its kubelet has stopped reporting")
        in_proxy = "exec", "-n", proxy.namespace, proxy.pod, "-c", proxy.container, "--"
        deadline = time.monotonic() + self.seconds
        with self.kubectl.start(*in_proxy, "vipline", *words) as process:
            try:
                while time.monotonic() + _SUSPECT_SECONDS + _PING_SECONDS < deadline:
                    with suppress(subprocess.TimeoutExpired):
                        return wait_for(process, _SUSPECT_SECONDS)
                    if others_answer():
                        if not self._responds(in_proxy) and process.poll() is None:
                            raise NodeUnreachable(f"{node} is unreachable")
                        break
                return wait_for(process, max(0.1, deadline - time.monotonic()))
            finally:
                process.kill()

    def _responds(self, in_proxy: Sequence[str]) -> bool:
        """Even an error shows that the kubelet is there."""
        try:
            self.kubectl.run(*in_proxy, "true", seconds=_PING_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        return True


def _failure_reason(output: str, node: str, proxy: Proxy | None) -> str:
    """Why a node gave no answer. Node and Pod names are masked, so that equal failures are grouped."""
    if _NO_COMMAND.search(output):
        return KUBE_PROXY
    if _NO_KUBELET.search(output):
        return UNREACHABLE
    if _NOT_UNDERSTOOD.search(output):
        return TOO_OLD
    line = last_line(output).replace(proxy.pod if proxy else node, "POD").replace(node, "NODE")
    return f"failed with {line!r}"
