"""Shared by the read-only commands: choosing the running proxy or a source, and naming it in the report."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import click
import msgspec

from vipline.cli.flags import switch, were_settings_given
from vipline.config.settings import Settings
from vipline.report.terminal import Report, write_json, write_text

if TYPE_CHECKING:
    from vipline.control.state import Question
    from vipline.review.preview import Preview
    from vipline.review.repository.loading import Options
    from vipline.subject import Subject

SHOWN = ("files", "recursive", "kubeconfig", "context", "config", "mode", "node_name", "cluster_cidrs", "netns")
ALL_FLAGS = "Every flag of `vipline run` is taken too."
ASKS = f"{ALL_FLAGS} Without any, it asks the proxy that runs in this network namespace."


def choose_subject(settings: Settings, question: "Question | None" = None) -> "Subject":
    from vipline.subject import Subject, ask_running_proxy

    return Subject(settings) if were_settings_given() else ask_running_proxy(settings, question)


def repository_flags(command: Callable[..., None]) -> Callable[..., None]:
    exclude = click.option("--exclude", multiple=True, metavar="PATTERN", help="Skip matching files and directories.")
    remote = switch("--allow-remote", "Let kustomize and helm fetch what the manifests refer to.")
    return exclude(cast(Callable[..., None], remote(command)))


def repository_options(settings: Settings, exclude: Sequence[str], allow_remote: bool) -> "Options":
    from vipline.review.repository.loading import Options

    return Options(settings.recursive, exclude, allow_remote)


def subject_or_preview(
    settings: Settings, exclude: Sequence[str], allow_remote: bool, question: "Question | None" = None
) -> "Subject | Preview":
    from vipline.subject import Subject

    if not settings.files:
        return choose_subject(settings, question)
    from vipline.review.preview import read_manifests

    found = read_manifests(settings, repository_options(settings, exclude, allow_remote))
    return Subject(settings, objects=found) if isinstance(found, list) else found


def show_with_origin(report: Report, subject: "Subject", output: str, *, on_one_line: bool = False) -> None:
    from vipline.report.origin import running_proxy

    origin = running_proxy(subject.state, subject.settings) if subject.state else None
    if output == "json":
        write_json({**msgspec.to_builtins(report), "runningProxy": origin}, on_one_line=on_one_line)
    else:
        write_text(itertools.chain(origin.text() if origin else (), report.text()))
