import os

import pytest

from support import conda_forge
from support.commands import CHECKOUT
from support.repositories import check, save


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr("vipline.runtime.logs.configure", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def builders(monkeypatch):
    """Puts kustomize and helm first on the PATH."""
    folder = conda_forge.install(CHECKOUT / ".cache/builders", "helm", "kustomize", "kubernetes-helm")
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    return folder


@pytest.fixture
def pull_request(tmp_path):
    def compare(old, new, *flags):
        save(tmp_path / "main", old)
        save(tmp_path / "branch", new)
        return check("--from", "main", "-f", "branch", *flags)

    return compare
