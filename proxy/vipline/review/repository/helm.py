"""What a chart refers to, and having helm render it."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

from vipline.config.documents import parse_documents
from vipline.config.stream import Content, read_whole
from vipline.errors import SourceError
from vipline.review.repository.building import Buildable, Sandbox
from vipline.review.repository.programs import find_program
from vipline.review.repository.tree import SUFFIXES, Tree

FILE_NAME = "Chart.yaml"
# Without a cluster, helm would assume a version that many charts refuse.
_KUBERNETES = "1.34.0"
_MAX_RELEASE_NAME = 53
_MAX_LOCAL_DEPENDENCIES = 200


class Chart(Buildable):
    without_program = "helm is not installed: of a chart, only the files that are no templates are read"

    def __init__(self, tree: Tree, folder: Path) -> None:
        super().__init__(tree, folder)
        self._release = "release"
        # Each chart to copy, and where to: helm wants a file:// dependency inside `charts/`.
        self._copies = [(folder, Path("chart"))]
        self._repositories: set[str] = set()
        try:
            for source, place in self._copies:
                self._read(source, place)
        except (SourceError, OSError, ValueError) as error:
            self.obstacles.append(str(error))
        self.manifests = {it for it in self.inputs if it.name.endswith(SUFFIXES) and "templates" in self._below(it)}

    def other_values_files(self) -> list[Path]:
        """Such as `values-prod.yaml`, which only the command that installs the chart could tell us to use."""
        named = (it for it in self.inputs if "values" in it.name and it.name.endswith((".yaml", ".yml")))
        return sorted(it for it in named if self._below(it)[0] not in ("templates", "charts", "values.yaml", ".."))

    def _below(self, path: Path) -> tuple[str, ...]:
        return Path(os.path.relpath(path, self.folder)).parts

    def _read(self, folder: Path, place: Path) -> None:
        self.inputs.update(files := list(self.tree.everything_in(folder)))
        if outside := next((it for it in files if not self.tree.holds(it)), None):
            raise SourceError(self.tree.why_outside(outside))
        if len(self._copies) > _MAX_LOCAL_DEPENDENCIES:
            raise SourceError(f"it has more file:// dependencies than the limit of {_MAX_LOCAL_DEPENDENCIES}")
        self.uses.update(it.parent.resolve() for it in files if it.name == FILE_NAME and it.parent != folder)
        chart = self._fields(folder / "requirements.yaml") | self._fields(folder / FILE_NAME)
        if folder == self.folder:
            self.is_part = chart.get("type") == "library"
            name = re.sub("[^a-z0-9]+", "-", str(chart.get("name")).lower())
            self._release = name[:_MAX_RELEASE_NAME].strip("-") or self._release
        dependencies = chart.get("dependencies")
        for dependency in dependencies if isinstance(dependencies, list) else ():
            if isinstance(dependency, dict):
                self._add_dependency(folder, place, str(dependency.get("name")), str(dependency.get("repository", "")))

    def _fields(self, file: Path) -> dict[str, Any]:
        content = Content(self.tree.show(file), read_whole(str(file)) if file.is_file() else b"")
        documents = parse_documents(content, is_json=False, on_duplicate=lambda _: None)
        return next((it.value for it in documents if isinstance(it.value, dict)), {})

    def _add_dependency(self, folder: Path, place: Path, name: str, repository: str) -> None:
        packed = re.compile(rf"{re.escape(name)}-v?\d.*\.tgz")
        vendored = folder.glob("charts/*")
        is_there = any(packed.fullmatch(it.name) or self._fields(it / FILE_NAME).get("name") == name for it in vendored)
        if repository.startswith("file://"):
            source = Path(os.path.realpath(folder / repository.removeprefix("file://")))
            if not self.tree.holds(source):
                raise SourceError(self.tree.why_outside(source))
            self.uses.add(source)
            copy = source, place / "charts" / f"local-{len(self._copies)}"
            if not is_there and not any(it == source and to.parent == copy[1].parent for it, to in self._copies):
                self._copies.append(copy)
        elif repository and not is_there:
            self.remote.append(f"{name} in {repository}")
            self._repositories.add(repository)

    @staticmethod
    def program() -> list[str] | None:
        return [path] if (path := find_program("helm")) else None

    def build(self, sandbox: Sandbox, program: list[str]) -> bytes:
        chart = self._assemble(sandbox, program)
        # A schema can refer to any URL or file, which helm would fetch.
        flags = "--skip-schema-validation", "--no-hooks", f"--kube-version={_KUBERNETES}"
        return sandbox.run(*program, "template", self._release, chart, *flags)

    def _assemble(self, sandbox: Sandbox, program: list[str]) -> Path:
        """A copy that has the chart's dependencies, and no ignored file for a template's `.Files` to print."""

        def hidden(directory: str, names: list[str]) -> list[str]:
            return [name for name in names if self.tree.hides(Path(directory, name))]

        if not self.remote:
            for source, place in self._copies:
                shutil.copytree(source, sandbox.home / place, ignore=hidden)
            return sandbox.home / "chart"
        # helm packs file:// dependencies itself as it fetches the others, so each keeps its place in the tree.
        places = {it: sandbox.home / "tree" / it.relative_to(self.tree.boundary) for it, _ in self._copies}
        for source, place in places.items():
            shutil.copytree(source, place, ignore=hidden, dirs_exist_ok=True)
        for number, url in enumerate(sorted(it for it in self._repositories if it.startswith("http"))):
            sandbox.run(*program, "repo", "add", f"repository-{number}", url)
        for source in reversed(places):
            sandbox.run(*program, "dependency", "build", places[source])
        return places[self.folder]
