import os

import pytest

from support import conda_forge
from support.commands import CHECKOUT
from support.repositories import check, save


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr("vipline.runtime.logs.configure", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def builders(monkeypatch):
    """Puts kustomize and helm first on the PATH."""
    directory = conda_forge.install(CHECKOUT / ".cache/builders", "helm", "kustomize", "kubernetes-helm")
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    return directory


@pytest.fixture
def pull_request(tmp_path):
    def compare(old, new, *flags):
        save(tmp_path / "main", old)
        save(tmp_path / "branch", new)
        return check("--from", "main", "-f", "branch", *flags)

    return compare
