"""Whether a node already serves when the proxy starts, by the rules of an earlier run or of kube-proxy."""

import contextlib
import logging

from vipline.backend import bundled_backend_names, load_backend
from vipline.config.settings import Settings
from vipline.kernel import netns

log = logging.getLogger(__name__)


def has_earlier_rules(settings: Settings) -> bool:
    """Whether the kernel has Service rules. Blocks. The configured mode is tried first, as a restart is commonest."""
    for mode in dict.fromkeys([settings.mode, *bundled_backend_names()]):
        try:
            with netns.inside(settings.netns), contextlib.ExitStack() as stack:
                backend = load_backend(mode, settings)
                stack.callback(backend.stop)
                # Rules that lead to a relay serve nobody once its process has gone.
                if (backend.outlives_process and backend.removable("cleanup")) or backend.removable("kube-proxy"):
                    return True
        except Exception as error:  # A plug-in may raise anything.
            log.debug("cannot look for the rules of mode %s: %s", mode, error)
    return False
