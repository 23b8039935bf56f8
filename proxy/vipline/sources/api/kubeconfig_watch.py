"""Noticing that the running proxy's kubeconfig has changed."""

import asyncio
import logging
from pathlib import Path

from vipline.config.settings import Settings
from vipline.errors import ConfigError, SourceError
from vipline.sources.api.access import find_access
from vipline.sources.api.client import ApiClient
from vipline.sources.api.kubeconfig import Access

log = logging.getLogger(__name__)

CHECK_SECONDS = 2.0


class KubeconfigWatch:
    """Content is compared, so any way of swapping the file counts."""

    def __init__(self, settings: Settings, access: Access) -> None:
        self._settings = settings
        self._access = access
        self._path = Path(settings.kubeconfig)
        self._content: bytes | None = None
        self._last_error = ""

    async def changed(self) -> Access:
        """Returns once the file gives another server or other credentials, and they can be loaded."""
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                if access := await self._read_if_changed():
                    return access
            except (OSError, ConfigError, SourceError) as error:
                if str(error) != self._last_error:
                    log.warning("the changed kubeconfig cannot be used, so the last good one stays: %s", error)
                self._last_error = str(error)

    async def _read_if_changed(self) -> Access | None:
        # A pipe can be read only once, and a file that is being replaced may be missing for a moment.
        if not self._path.is_file() or (content := self._path.read_bytes()) == self._content:
            return None
        before = self._access
        access = find_access(self._settings, read_only=False)
        if access != before:
            await ApiClient(access).credentials.current()
        self._access = access
        self._content = content
        self._last_error = ""
        return None if access == before else access
