"""Building the tests, and the images that their Pods run. Only the first call takes minutes."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from lab import debian
from testbed import images, programs
from testbed.processes import run

DIRECTORY = programs.CACHE / "conformance-1.20"
# One Debian with the tools that the tests call stands in for each image. These are their names and entry points.
IMAGES = {
    "localhost/agnhost:2.21": 'ENTRYPOINT ["/agnhost"]\nCMD ["pause"]',
    "localhost/pause:3.2": 'ENTRYPOINT ["/agnhost", "pause"]',
    "localhost/busybox:1.29": "",
    "localhost/jessie-dnsutils:1.0": "",
}
_TOOLS = """FROM localhost/vipline-base-trixie
    RUN apt-get update && apt-get install --yes --no-install-recommends \\
        bind9-dnsutils conntrack curl iproute2 netbase netcat-openbsd procps wget && rm -r /var/lib/apt/lists
    RUN mkdir /uploads && ln -sf bash /bin/sh
    COPY agnhost /
"""
_REGISTRIES = "dockerLibraryRegistry", "e2eRegistry", "gcRegistry", "promoterE2eRegistry"


def install():
    programs.once(DIRECTORY, _compile)
    images.build_ours()
    for tag, entry_point in IMAGES.items():
        images.build_from(_TOOLS + entry_point, tag, DIRECTORY)


def _compile(directory):
    directory.mkdir()
    with tempfile.TemporaryDirectory(dir=programs.CACHE) as name:
        scratch = Path(name)
        source = debian.upstream_source("bookworm", "kubernetes", scratch)
        _drop_check_of_internet(source / "test/e2e/network/networking.go")
        (source / "test/ours").mkdir()
        shutil.copy(Path(__file__).with_name("main_test.go"), source / "test/ours")
        run("micromamba", "create", "--yes", "--prefix", scratch / "go", "--channel", "conda-forge", "go-nocgo=1.15")
        settings = {"GOCACHE": f"{scratch}/cache", "GOFLAGS": "-mod=vendor", "GOPROXY": "off", "CGO_ENABLED": "0"}
        for words in (
            ("test", "-c", "-vet=off", "-o", directory / "network.test", "./test/ours"),
            ("build", "-ldflags=-s", "-o", directory, "./test/images/agnhost", "github.com/onsi/ginkgo/ginkgo"),
        ):
            subprocess.run([scratch / "go/bin/go", *words], cwd=source, env=os.environ | settings, check=True)
    (directory / "registries.yaml").write_text("".join(f"{registry}: localhost\n" for registry in _REGISTRIES))


def _drop_check_of_internet(path):
    """One group of tests first fetches a page from the internet, which the cluster cannot reach."""
    text, count = re.subn(
        r'(?s)\tginkgo\.BeforeEach\(func\(\) \{\n[^}]*"http://google.com".*?\n\t\}\)\n', "", path.read_text()
    )
    if count != 1:
        raise RuntimeError(f"{path} is not as expected")
    path.write_text(text.replace('\t"net/http"\n', ""))
