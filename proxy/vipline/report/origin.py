"""The running proxy that a report came from, and how fresh its data is."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec import Struct

from vipline.config.settings import Settings
from vipline.control.state import ProxyState
from vipline.report import Styled


def timestamp(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def ago(moment: str) -> str:
    seconds = max(0, round(time.time() - datetime.fromisoformat(moment).timestamp()))
    if seconds < 120:
        return f"{seconds} s ago"
    return f"{seconds // 60} min ago" if seconds < 7200 else f"{seconds // 3600} h ago"


class RunningProxy(Struct, rename="camel"):
    """The times are in RFC 3339."""

    version: str
    mode: str
    node: str
    source: str
    last_contact: str | None
    source_failure: str | None
    last_sync: str | None
    sync_failure: str | None

    def text(self) -> Iterator[Styled]:
        heard = f", last heard {ago(self.last_contact)}" if self.last_contact else ""
        synced = f"Its last sync was {ago(self.last_sync)}." if self.last_sync else "It has not synced yet."
        yield Styled(f"From the running proxy: vipline {self.version}, {self.mode} mode, node {self.node}.", "dim")
        yield Styled(f"It follows {self.source}{heard}. {synced}", "dim")
        if self.source_failure:
            yield Styled(f"What it knows may be out of date: {self.source_failure}", "yellow")
        if self.sync_failure:
            yield Styled(f"Its syncs are failing: {self.sync_failure}", "red")
        yield Styled("")


def running_proxy(state: ProxyState, settings: Settings) -> RunningProxy:
    return RunningProxy(
        version=state.version,
        mode=settings.mode,
        node=settings.node_name,
        source=state.source.description,
        last_contact=timestamp(state.source.last_contact),
        source_failure=state.source.failure,
        last_sync=timestamp(state.sync.last_success),
        sync_failure=state.sync.failure,
    )
