"""vipline away from the checkout."""

import os
import re
import subprocess
import sys

import pytest

from lab.network import V4
from lab.proxy import NFTABLES
from support.commands import CHECKOUT
from support.manifests import serving

DEMO_LINES = "  web-2       10.244.0.12    0\n", "    - 10.244.0.12:8080  steered away from"


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_copy_installed_without_a_compiler_runs_the_demo(tmp_path, origin):
    pip = sys.executable, "-m", "pip"
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    package = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+file://{CHECKOUT}"
    run(*pip, "--python", tmp_path / "venv/bin/python", "install", "--only-binary=:all:", package)
    output = run(tmp_path / "venv/bin/vipline", "demo", cwd=tmp_path)
    assert all(line in output for line in DEMO_LINES)


def test_the_demo_needs_only_a_user_namespace_and_leaves_nothing():
    output = run("unshare", "--user", "--map-user=1000", "--map-group=1000", sys.executable, "-m", "vipline", "demo")
    assert all(line in output for line in DEMO_LINES)
    failures = [int(count) for count in re.findall(r", (\d+) failed\.", output)]
    assert (failures[0] > 0, failures[1:]) == (True, [0, 0, 0])
    assert "web-1" not in run("ip", "netns", "list")


def test_nftables_mode_needs_neither_libnftables_nor_pyroute2(lab):
    library = os.path.realpath(run("sh", "-c", "ldconfig -p | sed -n 's/.*libnftables.so.1 .*=> //p'").strip())
    proxy = lab.proxy(NFTABLES)
    proxy.write(*serving("web", "10.96.0.1", [V4.r]))
    hidden = "unshare", "--mount", "sh", "-ec", f'mount --bind /dev/null {library}; exec "$@" 2>&1', "-"
    imports = run(
        *hidden,
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "vipline",
        "run",
        "--once",
        "-f",
        proxy.manifests,
        *proxy.flags,
    )
    assert ("vipline_backends.kit.routes" in imports, "pyroute2" in imports) == (True, False)
    assert lab.reached("10.96.0.1") == {V4.r}
