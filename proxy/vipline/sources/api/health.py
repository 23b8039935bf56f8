"""The state of the connection to the API server, for the log, the metrics and the commands that report."""

import logging
import time
from collections.abc import Hashable

from vipline.sources import SourceStatus
from vipline.sources.api.failures import MalformedResponse, StatusError, describe

log = logging.getLogger(__name__)


class ApiHealth:
    """An outage fails every resource, and again at each retry, but each cause is logged only once."""

    def __init__(self) -> None:
        self.last_contact: float | None = None
        self.server = ""
        self._failures: dict[str, str] = {}
        self._logged: set[Hashable] = set()

    @property
    def status(self) -> SourceStatus:
        failure = next(reversed(self._failures.values()), None)
        return SourceStatus(f"the API server {self.server}", self.last_contact, failure)

    def is_failing(self, resource: str) -> bool:
        return resource in self._failures

    def record_contact(self) -> None:
        self.last_contact = time.time()

    def connection_is_alive(self) -> None:
        """While the watches are open, a live connection means that nothing has changed."""
        if self.last_contact and not self._failures:
            self.record_contact()

    def explain(self, resource: str, error: Exception) -> str:
        return f"cannot read {resource} from {self.server}: {describe(error)}"

    def failed(self, resource: str, error: Exception, *, is_routine: bool = False) -> None:
        """A routine failure, such as a cut connection, is not worth a warning unless the retry fails too."""
        has_failed_before = self._failures.pop(resource, None) is not None
        self._failures[resource] = message = self.explain(resource, error)
        cause = _cause(error)
        if cause in self._logged or (is_routine and not has_failed_before):
            log.debug("%s", message)
        else:
            self._logged.add(cause)
            log.warning("%s; the rules stay, and we keep trying", message)

    def recovered(self, resource: str) -> None:
        self._failures.pop(resource, None)
        if self._logged and not self._failures:
            self._logged.clear()
            log.info("following %s again", self.server)


def _cause(error: Exception) -> Hashable:
    """What makes two failures the same. The text of some names the resource, or a position in the response."""
    if isinstance(error, StatusError):
        return error.code
    return MalformedResponse if isinstance(error, MalformedResponse) else describe(error)
