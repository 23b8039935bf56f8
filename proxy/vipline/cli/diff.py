"""`vipline diff`."""

import click

from vipline.cli.flags import Command
from vipline.cli.subject import ASKS, SHOWN, choose_subject, repository_flags, repository_options, show_with_origin
from vipline.config.settings import Settings
from vipline.errors import ConfigError
from vipline.report.terminal import progress, write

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
@repository_flags
def diff(
    settings: Settings,
    old: tuple[str, ...],
    overlay: tuple[str, ...],
    exclude: tuple[str, ...],
    allow_remote: bool,
    fail_on: str,
    output: str,
) -> None:
    """Say what `run` would change for each Service, and show the rules.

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
    from vipline.report.plan import report_plan
    from vipline.review import offline_plan
    from vipline.subject import Subject

    with progress("Comparing"):
        subject = Subject(settings) if old and not overlay else choose_subject(settings)
        options = repository_options(settings, exclude, allow_remote)
        if overlay:
            report = offline_plan.plan_overlay(subject, overlay, old, options)
        elif old:
            report = offline_plan.plan_between(settings, old, options)
        elif exclude or allow_remote:
            raise ConfigError("--exclude and --allow-remote need --from or --overlay: `run -f` knows neither")
        else:
            comparison = compare_with_kernel(subject, wants_consequences=True)
            report = report_plan(subject.settings.mode, comparison.lines, comparison.consequences)
    if output == "markdown":
        write([report.markdown()])
    else:
        show_with_origin(report, subject, output)
    raise click.exceptions.Exit(report.breaks if fail_on == "breakage" else report.differs)
