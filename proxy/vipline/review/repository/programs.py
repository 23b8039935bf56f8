"""Finding git, helm and kustomize. A relative entry of PATH, such as `.`, would find a pull request's own file."""

import os
import shutil


def search_path() -> str:
    return os.pathsep.join(filter(os.path.isabs, os.get_exec_path()))


def find_program(name: str) -> str | None:
    return shutil.which(name, path=search_path())
