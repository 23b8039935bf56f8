"""Finding what a tree contains: the directories to build, and the files to read as they are."""

import os
from collections.abc import Iterable, Set
from pathlib import Path

from vipline.review.repository.building import Buildable
from vipline.review.repository.helm import Chart
from vipline.review.repository.kustomize import Kustomization, kustomization_in
from vipline.review.repository.tree import CHART_FILE, SUFFIXES, Tree

_OTHER_TOOLS_SUFFIXES = ".jsonnet", ".libsonnet", ".cue", ".gotmpl", ".j2", ".tmpl", ".tpl", ".template"


class Scan:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.buildables: dict[Path, Buildable] = {}
        # The files of tools that may make Services, and that are not run.
        self.other_tools_files: list[Path] = []
        files = self._walk() if tree.root.is_dir() else []
        referenced = {path for buildable in self.buildables.values() for path in buildable.inputs}
        referenced |= {Path(os.path.realpath(path)) for path in referenced}
        rest = [path for path in files if path not in referenced]
        self.plain = [path for path in rest if path.parent not in self.buildables]
        # Files beside a kustomization that none refers to, and that are therefore never applied.
        self.unlisted = [path for path in rest if path.parent in self.buildables]
        self.used = _used_by(buildable for buildable in self.buildables.values() if not buildable.is_library)

    def _walk(self) -> list[Path]:
        """Links to directories could form a loop, and are not followed. One that leads out is kept, to be refused."""
        tree = self.tree
        files = []
        directories = [tree.root]
        for directory in directories:
            if os.path.lexists(directory / CHART_FILE):
                self.buildables[directory] = Chart(tree, directory)
                subcharts = (file.parent for file in sorted(directory.glob(f"charts/*/{CHART_FILE}")))
                directories += (
                    subchart
                    for subchart in subcharts
                    if tree.recursive and subchart.resolve() == subchart and not tree.skips(subchart)
                )
                continue
            if kustomization_in(tree, directory):
                self.buildables[directory] = Kustomization(tree, directory)
            for entry in tree.entries(directory):
                path = Path(entry)
                if entry.is_dir(follow_symlinks=False):
                    directories += [path] if tree.recursive else []
                elif os.path.isdir(path):
                    files += [path] if tree.recursive and not tree.can_read(path) else []
                elif entry.name.endswith(SUFFIXES):
                    files.append(path)
                if entry.name.endswith(_OTHER_TOOLS_SUFFIXES) or entry.name.startswith("helmfile."):
                    self.other_tools_files.append(path)
        return files

    def roots(self, also: Set[str] = frozenset()) -> list[Buildable]:
        """What to build: each chart, each kustomization that no other uses, and those whose names are in `also`."""
        complete = [buildable for buildable in self.buildables.values() if not buildable.is_library]
        # A kustomization that is used, but by no root, is in a cycle. Building it reports that.
        bases = _used_by(buildable for buildable in complete if buildable.directory not in self.used)
        return [
            buildable
            for buildable in complete
            if isinstance(buildable, Chart)
            or buildable.directory not in bases
            or self.tree.name(buildable.directory) in also
        ]


def _used_by(buildables: Iterable[Buildable]) -> set[Path]:
    return {directory for buildable in buildables for directory in buildable.uses}
