"""What the commands that only look have in common: whom they ask, and saying so."""

import itertools
from typing import TYPE_CHECKING

import msgspec

from vipline.cli.flags import were_settings_given
from vipline.config.settings import Settings
from vipline.report.terminal import Report, write_json, write_text

if TYPE_CHECKING:
    from vipline.inspection.subject import Subject

SHOWN = ("files", "recursive", "kubeconfig", "context", "config", "mode", "node_name", "cluster_cidrs", "netns")
ALL_FLAGS = "Every flag of `vipline run` is taken too."
ASKS = f"{ALL_FLAGS} Without any, it asks the proxy that runs in this network namespace."


def choose_subject(settings: Settings) -> "Subject":
    from vipline.inspection.subject import Subject, ask_running_proxy

    return Subject(settings) if were_settings_given() else ask_running_proxy(settings)


def show_with_origin(report: Report, subject: "Subject", output: str) -> None:
    from vipline.report.origin import running_proxy

    origin = running_proxy(subject.state, subject.settings) if subject.state else None
    if output == "json":
        write_json({**msgspec.to_builtins(report), "runningProxy": origin})
    else:
        write_text(itertools.chain(origin.text() if origin else (), report.text()))
