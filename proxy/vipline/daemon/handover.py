"""Leaving another mode's rules to serve, when the running mode cannot do so without its process.

The next start takes over from them as it does from any other mode: it installs its own rules, and then removes these.
"""

import dataclasses
import logging
import time

from vipline.backend import AnyBackend, load_backend
from vipline.capabilities import Capabilities
from vipline.config.settings import Settings
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.model import Ruleset
from vipline.resolve.support import for_another_backend

log = logging.getLogger(__name__)

# Handshakes that began under the old rules get this long to complete.
_HANDSHAKE_SECONDS = 0.1


class Handover(Observer):
    """Remembers the last ruleset that was served. A process that never synced leaves the kernel as it found it."""

    def __init__(self, settings: Settings, backend: AnyBackend) -> None:
        self._settings = settings
        self._mode = backend.hands_over_to
        self._ruleset: Ruleset | None = None

    def synced(self, report: SyncReport) -> None:
        self._ruleset = report.ruleset

    def cancel(self) -> None:
        self._mode = None

    def write_rules(self) -> None:
        """Write the other mode's rules. Call it on the backend's thread, just before `stop`."""
        mode = self._mode
        if mode is None or self._ruleset is None or not self._ruleset.frontends:
            return
        try:
            backend = load_backend(mode, dataclasses.replace(self._settings, mode=mode))
            try:
                backend.check()
                desired = for_another_backend(self._ruleset, Capabilities.of(backend), backend.unsupported)
                backend.apply(backend.plan(desired, backend.read()))
            finally:
                backend.stop()
        except Exception as error:
            log.error("cannot leave %s rules, so nothing is served until the next start: %s", mode, error)
            return
        log.info("left %s rules to serve until the next start; `vipline cleanup` removes them", mode)
        time.sleep(_HANDSHAKE_SECONDS)
