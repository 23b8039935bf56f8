"""Settings as flags, read the way Go programs read theirs."""

import logging
import signal
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import click

from vipline.config import values
from vipline.config.load import load_settings
from vipline.config.option import Option
from vipline.config.settings import INERT_OPTIONS, OPTIONS, Settings
from vipline.errors import ViplineError
from vipline.runtime import logs

log = logging.getLogger(__name__)

CONTEXT = {"help_option_names": ["-h", "--help"]}
_SHORT = {"--filename": ["-f"], "--recursive": ["-R"], "--v": ["-v"]}
_PREFIX = "setting_"
# A comma in a value of these flags does not start another value.
_VERBATIM = "--filename", "--backend-option"
# These flags say where and how to look, and how to log. By themselves they change nothing of what a proxy would do.
_NEUTRAL = {"--netns", "--recursive", "--v", "--logging-format"}
_HAS_SETTINGS = "vipline.has_settings"


def were_settings_given() -> bool:
    """Whether a flag of the current command names a source or a setting."""
    return bool(click.get_current_context().meta[_HAS_SETTINGS])


class Switch(click.Option):
    """`--name`, or `--name=false`. It never takes the next argument."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        return None if self.hidden else (", ".join(self.opts), self.help or "")


def switch(flag: str, help: str) -> Callable[[Any], Any]:
    return click.option(flag, cls=Switch, type=bool, default=False, help=help)


class Command(click.Command):
    """A command that accepts every setting as a flag. --help lists `shown`. The callback receives `settings`."""

    def __init__(
        self, *arguments: Any, shown: Iterable[str] = OPTIONS, is_daemon: bool = False, fails_with: int = 2, **more: Any
    ) -> None:
        super().__init__(*arguments, **{**more, "context_settings": CONTEXT})
        self._is_daemon = is_daemon
        self._fails_with = fails_with
        self._shown = shown
        self._own_params = vars(self).pop("params")

    @cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        """They are made on first use, since each command has hundreds and only one command runs."""
        params = list(self._own_params)
        for name, option in OPTIONS.items():
            params += _parameters(option, hidden=name not in self._shown)
        for option in INERT_OPTIONS:
            params += _parameters(option, hidden=True)
        return params

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        switches = {
            name: parameter.opts[-1]
            for parameter in self.params
            if isinstance(parameter, Switch)
            for name in parameter.opts
        }
        spelled = []
        for argument in args:
            name, equals, value = argument.partition("=")
            if name.startswith("--") or name in switches:
                name = switches.get(name, name.replace("_", "-"))
                spelled.append(f"{name}=true" if name in switches and not equals else name + equals + value)
            else:
                spelled += [name, value] if equals and len(name) == 2 and name[0] == "-" else [argument]
        try:
            return super().parse_args(ctx, spelled)
        except click.UsageError as error:
            error.show()
            ctx.exit(self._fails_with)

    def invoke(self, ctx: click.Context) -> Any:
        given = {name: ctx.params.pop(name) for name in list(ctx.params) if name.startswith(_PREFIX)}
        flags = {
            "--" + name.removeprefix(_PREFIX).replace("_", "-"): value
            for name, value in given.items()
            if value not in (None, ())
        }
        ctx.meta[_HAS_SETTINGS] = bool(flags.keys() - _NEUTRAL)
        logs.configure(flags.get("--logging-format", "text"))
        try:
            ctx.params["settings"] = self._settings(flags, ctx.obj or Settings.mode)
            return super().invoke(ctx)
        except ViplineError as error:
            log.error("%s", error)
            ctx.exit(self._fails_with)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except (click.exceptions.Exit, click.ClickException):
            raise
        except Exception:
            # Left to Python, the status would be 1, which `diff` uses to report a difference.
            log.exception("this is a bug in vipline: please report it")
            ctx.exit(self._fails_with)

    def _settings(self, flags: dict[str, Any], default_mode: str) -> Settings:
        lists = {
            flag: ",".join(value) for flag, value in flags.items() if isinstance(value, tuple) and flag not in _VERBATIM
        }
        settings, warnings, ignored = load_settings(flags | lists, default_mode)
        is_daemon = self._is_daemon and not settings.once
        logs.configure(settings.logging_format, settings.verbosity, is_daemon=is_daemon)
        for warning in warnings:
            log.warning("%s", warning)
        if ignored:
            log.info("accepted, but without effect here: %s", ", ".join(ignored))
        return settings


def _parameters(option: Option, hidden: bool) -> list[click.Parameter]:
    default = option.type.dump(option.default)
    is_switch = option.type is values.BOOLEAN
    return [
        (Switch if is_switch else click.Option)(
            [*_SHORT.get(flag, ()), flag, _PREFIX + flag[2:].replace("-", "_")],
            type=click.Path(readable=False) if option.type.metavar == "PATH" else str,
            metavar=option.type.metavar,
            multiple=option.type.repeatable,
            help=option.help
            + (f" [default: {str(default).lower() if is_switch else default}]" if option.default else ""),
            hidden=hidden,
        )
        for flag in dict.fromkeys(spelling.flag for spelling in option.spellings)
        if flag
    ]
