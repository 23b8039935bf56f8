"""What `preflight` shows."""

from msgspec import Struct

from vipline.diagnose.migration import Difference
from vipline.report import Styled, Text

_MAX_NAMES = 10


class PreflightReport(Struct, frozen=True, rename="camel"):
    node: str
    mode: str
    kube_proxy_mode: str
    obstacles: list[str]
    removals: list[str]
    differences: list[Difference]
    limits: list[str]
    warnings: list[str] = []

    def text(self) -> Text:
        if self.obstacles:
            yield Styled(f"Node {self.node} cannot run vipline in {self.mode} mode.", "red")
            yield from (Styled(f"  {obstacle}") for obstacle in self.obstacles)
        else:
            yield Styled(f"Node {self.node} can run vipline in {self.mode} mode.", "green")
        yield from (Styled(f"Warning: {warning}", "yellow") for warning in self.warnings)
        removals = self.removals or ["nothing: kube-proxy has no rules here"]
        changes = [line for difference in self.differences for line in _lines(difference)]
        for heading, lines in (
            ("Once its own rules are in, it would remove", removals),
            (f"Compared with kube-proxy in {self.kube_proxy_mode} mode", changes),
            (f"The limits of {self.mode} mode", self.limits),
        ):
            if lines:
                yield Styled("")
                yield Styled(f"{heading}:", "bold")
                yield from (Styled(f"  {line}") for line in lines)


def _lines(difference: Difference) -> list[str]:
    names = difference.services[:_MAX_NAMES]
    more = len(difference.services) - _MAX_NAMES
    listing = ", ".join(names) + (f" and {more:,} more, which -o json lists" if more > 0 else "")
    return [difference.text, f"    {listing}"] if names else [difference.text]
