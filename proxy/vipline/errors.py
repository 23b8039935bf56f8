"""Failures that an operator can act on. Each message is one line that says what to do."""


class ViplineError(Exception):
    """Shown without a traceback."""


class ConfigError(ViplineError):
    """A flag or a configuration file is wrong."""


class SourceError(ViplineError):
    """The API server or a manifest could not be read."""


class Unavailable(ViplineError):
    """This host lacks a library, a program, a privilege or a kernel feature."""
