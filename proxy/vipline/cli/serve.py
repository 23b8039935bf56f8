"""The commands that program the kernel."""

import sys

import click

from vipline import __version__
from vipline.cli.flags import Command, Switch, switch
from vipline.config.settings import Settings
from vipline.config.values import parse_duration
from vipline.errors import ConfigError, Unavailable, ViplineError
from vipline.kernel import instance, netns
from vipline.report.terminal import output_option, progress, write


@click.command(cls=Command, is_daemon=True, fails_with=1)
@switch("--cleanup", "Do as `vipline cleanup` does, and exit.")
@click.option("--write-config-to", type=click.Path(), help="Write the settings as a KubeProxyConfiguration, and exit.")
@click.option("--version", cls=Switch, default="false", help="Print the version, and exit.")
@output_option
def run(settings: Settings, cleanup: bool, write_config_to: str | None, version: str, output: str) -> None:
    """Follow the Services, and program the kernel.

    It takes all of kube-proxy's flags. The rules stay in place when it exits.

    \b
    Examples:
      sudo vipline run --kubeconfig kubeconfig --cluster-cidr 10.244.0.0/16
      sudo vipline run -f manifests/ --dry-run
    """
    if version in ("true", "raw"):
        write([f"vipline {__version__}\n"])
    elif write_config_to:
        _write_config(settings, write_config_to)
    elif sys.platform != "linux":
        raise Unavailable("the proxy needs Linux")
    elif cleanup:
        _clean(settings, keep_kube_proxy=False)
    elif settings.init_only and not settings.dry_run:
        from vipline.daemon.wiring import initialise

        initialise(settings)
    else:
        from vipline.cli.daemon import serve

        serve(settings, output)


def _write_config(settings: Settings, path: str) -> None:
    import yaml

    from vipline.config.load import as_configuration

    try:
        with open(path, "w") as file:
            yaml.safe_dump(as_configuration(settings), file)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _clean(settings: Settings, keep_kube_proxy: bool, timeout: float | None = None) -> None:
    import asyncio

    from vipline.daemon.rollback import require_nothing_left, wait_for_kube_proxy
    from vipline.daemon.takeover import remove_rules
    from vipline.kernel.host import require_net_admin

    if settings.dry_run:
        raise ConfigError("cleanup has no dry run")
    with netns.inside(settings.netns):
        require_net_admin()
    if timeout is not None:
        wait_for_kube_proxy(settings, timeout)
    with instance.lock(settings.netns), progress("Removing"):
        if failures := asyncio.run(remove_rules(settings, keep_kube_proxy=keep_kube_proxy)):
            raise ViplineError("; ".join(failure.message for failure in failures))
        if timeout is not None:
            require_nothing_left(settings)


@click.command(cls=Command, shown=("netns", "ipvs_exclude_cidrs", "metrics_address"), fails_with=1)
@switch("--keep-kube-proxy", "Leave kube-proxy's rules, as when going back to it.")
@click.option(
    "--wait-for-kube-proxy",
    "timeout",
    metavar="DURATION",
    help="First wait, for this long at most, until kube-proxy's metrics say that it has synced. Its rules are left.",
)
def cleanup(settings: Settings, keep_kube_proxy: bool, timeout: str | None) -> None:
    """Remove the rules of every mode, and kube-proxy's.

    Other programs' rules stay.

    \b
    Examples:
      sudo vipline cleanup
      sudo vipline cleanup --wait-for-kube-proxy 10m
    """
    try:
        seconds = None if timeout is None else parse_duration(timeout)
    except ValueError as error:
        raise ConfigError(f"--wait-for-kube-proxy: {timeout!r} {error}") from None
    _clean(settings, keep_kube_proxy or seconds is not None, seconds)


@click.command(cls=Command, shown=("netns",))
@click.argument("service", metavar="[NAMESPACE/SERVICE]", required=False)
def ready(settings: Settings, service: str | None) -> None:
    """Succeed if a running proxy has programmed its rules.

    It is for probes, and needs no privilege. With a Service, which takes root, one of its endpoints must also answer
    this host now.

    \b
    Examples:
      until vipline ready; do sleep 1; done
      vipline ready shop/web
    """
    is_ready = instance.is_ready(settings.netns)
    reason = None
    if is_ready and service:
        from vipline.diagnose.doctor.readiness import why_not_ready
        from vipline.subject import qualified

        reason = why_not_ready(settings, qualified(service))
    write([f"not ready: {reason}\n" if reason else "ready\n" if is_ready else "not ready\n"])
    raise click.exceptions.Exit(bool(reason) or not is_ready)


@click.command(cls=Command, shown=("mode",), fails_with=1)
def demo(settings: Settings) -> None:
    """Watch it work, in throw-away network namespaces.

    It needs no root where user namespaces are allowed, and leaves nothing behind.

    \b
    Example:
      vipline demo
    """
    if sys.platform != "linux":
        raise Unavailable("the demo needs Linux")
    from vipline.demo import launch

    launch(settings.mode)
