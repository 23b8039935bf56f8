"""What a tree holds: the folders to build, and the files to read as they are."""

import os
from collections.abc import Iterable, Set
from pathlib import Path

from vipline.review.repository import helm
from vipline.review.repository.building import Buildable
from vipline.review.repository.helm import Chart
from vipline.review.repository.kustomize import Kustomization, kustomization_in
from vipline.review.repository.tree import SUFFIXES, Tree


class Survey:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.buildables: dict[Path, Buildable] = {}
        files = self._walk() if tree.top.is_dir() else []
        referred_to = {it for buildable in self.buildables.values() for it in buildable.inputs}
        referred_to |= {Path(os.path.realpath(it)) for it in referred_to}
        rest = [it for it in files if it not in referred_to]
        self.plain = [it for it in rest if it.parent not in self.buildables]
        # Files beside a kustomization that none refers to, and that are therefore never applied.
        self.unlisted = [it for it in rest if it.parent in self.buildables]

    def _walk(self) -> list[Path]:
        """Links to folders could form a loop, and are not followed. One that leads out is kept, to be refused."""
        tree, files, folders = self.tree, [], [self.tree.top]
        for folder in folders:
            if os.path.lexists(folder / helm.FILE_NAME):
                self.buildables[folder] = Chart(tree, folder)
                continue
            if kustomization_in(tree, folder):
                self.buildables[folder] = Kustomization(tree, folder)
            for entry in tree.entries(folder):
                path = Path(entry)
                if entry.is_dir(follow_symlinks=False):
                    folders += [path] if tree.recursive else []
                elif os.path.isdir(path):
                    files += [path] if tree.recursive and not tree.holds(path) else []
                elif entry.name.endswith(SUFFIXES):
                    files.append(path)
        return files

    def tops(self, also: Set[str] = frozenset()) -> list[Buildable]:
        """Those that no other uses, and those whose names are in `also`."""
        whole = [it for it in self.buildables.values() if not it.is_part]
        used = _used_by(whole)
        reached = _used_by(it for it in whole if it.folder not in used)
        # What is used, but by no top, is in a cycle. Building it says so.
        return [it for it in whole if it.folder not in reached or self.tree.name(it.folder) in also]


def _used_by(buildables: Iterable[Buildable]) -> set[Path]:
    return {folder for it in buildables for folder in it.uses}
