"""`vipline diff`."""

import logging

import click

from vipline.cli.flags import Command, switch
from vipline.cli.subject import ASKS, SHOWN, choose_subject, repository_flags, repository_options, show_with_origin
from vipline.config.settings import Settings
from vipline.errors import ConfigError, SourceError
from vipline.report.terminal import progress, write, write_text

log = logging.getLogger(__name__)

_PATHS = click.Path(readable=False)


@click.command(cls=Command, shown=SHOWN, epilog=ASKS)
@click.option(
    "--from",
    "old",
    multiple=True,
    type=_PATHS,
    help="Compare with these manifests or git:REVISION, not with the kernel.",
)
@click.option("--overlay", multiple=True, type=_PATHS, help="Lay these manifests over the source, and compare with it.")
@click.option(
    "--fail-on",
    type=click.Choice(["change", "breakage"]),
    default="change",
    help="Exit with 1 for any change, or only for one that breaks traffic.",
)
@click.option(
    "-o", "--output", type=click.Choice(["text", "json", "markdown"]), default="text", help="The form of the result."
)
@switch("--staged", "With --from git:REVISION, judge what is staged, or pre-commit's --from-ref and --to-ref.")
@switch("--rules", "Show the rules too when comparing manifests.")
@repository_flags
def diff(
    settings: Settings,
    old: tuple[str, ...],
    overlay: tuple[str, ...],
    exclude: tuple[str, ...],
    allow_remote: bool,
    fail_on: str,
    output: str,
    staged: bool,
    rules: bool,
) -> None:
    """Say what `run` would change for each Service.

    It writes nothing. The exit status is 0 for no difference, 1 for a difference and 2 for an error.

    \b
    Examples:
      sudo vipline diff
      sudo vipline diff -f manifests/
      vipline diff -R --from main/ -f branch/
      vipline diff -R --from git:origin/main -f manifests/ --fail-on breakage -o markdown
      vipline diff --overlay shop.yaml --kubeconfig ~/.kube/config
    """
    from vipline.diagnose.comparison import compare_with_kernel
    from vipline.report.origin import running_proxy
    from vipline.report.plan import errors_markdown, report_plan
    from vipline.review import offline_plan
    from vipline.subject import Subject

    compares_manifests = bool(old or overlay)
    if not compares_manifests and (exclude or allow_remote or staged):
        raise ConfigError("--exclude, --allow-remote and --staged need --from or --overlay: `run -f` has none of them")
    try:
        with progress("Comparing"):
            subject = Subject(settings) if old and not overlay else choose_subject(settings)
            options = repository_options(settings, exclude, allow_remote)._replace(staged=staged)
            if overlay:
                report = offline_plan.plan_overlay(subject, overlay, old, options)
            elif old:
                report = offline_plan.plan_between(settings, old, options)
            else:
                comparison = compare_with_kernel(subject, wants_consequences=True)
                report = report_plan(subject.settings.mode, comparison.lines, comparison.consequences)
    except (ConfigError, SourceError) as error:
        if output == "markdown":  # A CI job's summary would otherwise be empty.
            write(["**vipline:** Nothing was checked.\n", errors_markdown([str(error)])])
        raise
    for message in report.errors:
        log.error("%s", message)
    with_rules = rules or not compares_manifests
    if output == "markdown":
        write([report.markdown(with_rules)])
    elif output == "json" or with_rules:
        show_with_origin(report, subject, output)
    else:
        origin = running_proxy(subject.state, subject.settings).text() if subject.state else ()
        write_text([*origin, *report.text(with_rules=False)])
    if report.errors:
        raise click.exceptions.Exit(2)
    raise click.exceptions.Exit(report.breaks if fail_on == "breakage" else report.differs)
