"""A whole backend, to start from. It sends each IPv4 ClusterIP to its first endpoint, and rewrites all on a change."""

import subprocess
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vipline.backend import Backend, Footprint, Line, Plan, Snapshot, WriteFailed
from vipline.model import Change, Forward, Frontend, FrontendKey, Kind, Ruleset

TABLE = "table ip tiny"


def nft(script: str) -> str:
    result = subprocess.run(["nft", "-f", "-"], input=script, capture_output=True, text=True, check=False)
    if result.returncode:
        raise WriteFailed(result.stderr)
    return result.stdout


@dataclass
class Rules(Snapshot):
    texts: set[str]

    def frontend_keys(self) -> Iterable[FrontendKey]:
        return ()


@dataclass
class Rewrite(Plan):
    before: set[str]
    after: set[str]

    def lines(self) -> Iterator[Line]:
        yield from (Line(None, "-", text) for text in sorted(self.before - self.after))
        yield from (Line(None, "+", text) for text in sorted(self.after - self.before))


class TinyBackend(Backend[Rules, Rewrite]):
    limits = ("only Pods' traffic is served, and only by a Service's first endpoint",)
    footprint = Footprint(nftables_tables=["tiny"])

    def unsupported(self, frontend: Frontend) -> str | None:
        is_simple = frontend.kind is Kind.CLUSTER_IP and frontend.key.family == 4
        return None if is_simple else "tiny mode serves IPv4 ClusterIPs alone"

    def read(self) -> Rules:
        listing = nft(f"list {TABLE}") if TABLE in nft("list tables") else ""
        return Rules({line.strip() for line in listing.splitlines() if " dnat " in line})

    def plan(self, desired: Ruleset, actual: Rules | None) -> Rewrite:
        self._planned = {
            f"ip daddr {key.address} {key.protocol} dport {key.port} dnat to {frontend.pod.endpoints[0]}"
            for key, frontend in desired.frontends.items()
            if isinstance(frontend.pod, Forward)
        }
        return Rewrite(actual.texts if actual else set(), self._planned)

    def plan_changes(self, desired: Ruleset, changes: Sequence[Change]) -> Rewrite:
        return self.plan(desired, Rules(self._planned)) if changes else Rewrite(self._planned, self._planned)

    def apply(self, plan: Rewrite) -> None:
        if plan:
            chain = "\n".join(["chain services { type nat hook prerouting priority -100;", *plan.after, "}"])
            nft(f"{TABLE}\ndelete {TABLE}\n{TABLE} {{\n{chain}\n}}")

    def cleanup(self) -> None:
        nft(f"{TABLE}\ndelete {TABLE}")
