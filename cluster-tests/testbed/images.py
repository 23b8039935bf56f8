"""The images that every node has. There is no registry, so those of Kubernetes are put together here."""

import os
import shutil
from pathlib import Path

from lab import debian, kubernetes, old_releases
from support.commands import CHECKOUT
from testbed import programs
from testbed.processes import run
from vipline import __version__

VIPLINE, FIRST_RELEASE = f"localhost/vipline:{__version__}", "localhost/vipline:0.1.0"
KUBE_PROXY = f"localhost/kube-proxy:v{kubernetes.VERSION}"
COREDNS_TAG, PAUSE = "test", "localhost/pause:test"
# It has Python, and no vipline.
TOOLBOX = KUBE_PROXY
# Its kube-proxy starts, stays up, and does nothing.
IDLE = "localhost/idle:test"
# Debian's nginx, on port 80.
NGINX = "localhost/nginx:test"
ARCHIVE = "images.tar"

_PODMAN = CHECKOUT / "tools/podman"
_PACKAGES = "/opt/vipline/lib/python3.13/site-packages"
# kube-proxy and the first release write through libnftables, and their real images have Debian 12's. Sets made by
# Debian 13's would crash the nodes' own `nft`.
_WITH_OLDER_NFT = f"""FROM {VIPLINE}
        COPY older-nft /"""
# They start from our image for its Debian, so that a node unpacks that only once.
_RECIPES = {
    FIRST_RELEASE: f"""{_WITH_OLDER_NFT}
        RUN rm -r {_PACKAGES}/vipline*
        COPY first-release {_PACKAGES}
        RUN python3 -m compileall -q -f --invalidation-mode unchecked-hash {_PACKAGES}/vipline*""",
    KUBE_PROXY: f"""{_WITH_OLDER_NFT}
        RUN rm -r /opt/vipline /usr/local/bin/*
        COPY kube-proxy coredns /usr/local/bin/
        ENTRYPOINT ["/usr/local/bin/kube-proxy"]""",
    f"localhost/coredns:{COREDNS_TAG}": f"""FROM {KUBE_PROXY}
        ENTRYPOINT ["/usr/local/bin/coredns"]""",
    IDLE: f"""FROM {KUBE_PROXY}
        RUN printf '#!/bin/bash\\ntrap exit TERM; sleep infinity & wait\\n' >/usr/local/bin/kube-proxy""",
    NGINX: f"""FROM {KUBE_PROXY}
        RUN apt-get update && apt-get install --yes --no-install-recommends nginx && rm -r /var/lib/apt/lists/*
        ENTRYPOINT ["nginx", "-g", "daemon off;"]""",
    PAUSE: f"""FROM {KUBE_PROXY}
        ENTRYPOINT ["bash", "-c", "trap exit TERM; sleep infinity & wait"]""",
}


def build_ours():
    run(CHECKOUT / "tools/image")


def build_from(recipe, tag, context):
    options = "--pull=never", "--network=host", "--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"
    run(_PODMAN, "build", *options, f"--tag={tag}", "--file=-", context, stdin=recipe)


def _add_older_nft(context):
    root = debian.unpacked("bookworm", "nftables")
    for path in [root / "usr/sbin/nft", *root.glob("usr/lib/*/libnftables.so.1.*")]:
        copy = context / "older-nft" / path.relative_to(root)
        copy.parent.mkdir(parents=True)
        shutil.copy2(path, copy)


def build(directory):
    """It leaves ARCHIVE in the directory. podman's cache makes all but the first call quick."""
    context = directory / "context"
    build_ours()
    (packages,) = Path(old_releases.install()[0]).parents[1].glob("lib/python*/site-packages")
    for package in packages.glob("vipline*"):
        shutil.copytree(package, context / "first-release" / package.name)
    _add_older_nft(context)
    shutil.copy2(kubernetes.PREFIX / "bin/kube-proxy", context)
    shutil.copy2(programs.CLIENTS / "bin/coredns", context)
    for tag, recipe in _RECIPES.items():
        build_from(recipe, tag, context)
    tags = VIPLINE, *_RECIPES, *os.environ.get("CLUSTER_IMAGES", "").split()
    run(_PODMAN, "save", "--multi-image-archive", f"--output={directory / ARCHIVE}", *tags)
    (directory / ARCHIVE).chmod(0o644)
