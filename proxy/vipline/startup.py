"""The first steps, which the proxy shares with the commands that only look. They import none of its other parts."""

from vipline.backend import AnyBackend
from vipline.capabilities import Capabilities
from vipline.config.settings import Settings
from vipline.kernel import netns
from vipline.kernel.host import require_net_admin
from vipline.tracker import Tracker


def tracker_for(settings: Settings, backend: AnyBackend) -> Tracker:
    return Tracker(settings, Capabilities.of(backend), backend.unsupported)


def enter_and_check(settings: Settings, backend: AnyBackend) -> None:
    """Move the calling thread to the namespace to be programmed, and see that the backend can work there."""
    netns.enter(settings.netns)
    require_net_admin()
    backend.check()
