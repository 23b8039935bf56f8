"""What a chart refers to, and having helm render it."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import Any

import yaml

from vipline.config.documents import parse_documents
from vipline.config.stream import Content, read_whole
from vipline.errors import SourceError
from vipline.review.repository.building import Buildable, Sandbox
from vipline.review.repository.programs import find_program
from vipline.review.repository.tree import CHART_FILE, SUFFIXES, Tree

# Without a cluster, helm would assume a version that many charts refuse.
_DEFAULT_KUBERNETES = "1.34.0"
_REQUIREMENTS_FILE = "requirements.yaml"
_MAX_RELEASE_NAME = 53
_MAX_LOCAL_DEPENDENCIES = 200
_MAX_VALUES_FILES = 200


class Chart(Buildable):
    missing_program = "helm is not installed"
    needs_left_out = re.compile(r"no template \S+ associated|nil pointer evaluating")

    def __init__(self, tree: Tree, directory: Path) -> None:
        super().__init__(tree, directory)
        self._release = "release"
        self._version_constraint = ""
        # Each chart to copy, and where to: helm wants a file:// dependency inside `charts/`.
        self._copies = [(directory, Path("chart"))]
        self._files: dict[Path, list[Path]] = {}
        # The files that list dependencies, without those that are left out.
        self._rewritten: dict[Path, dict[str, Any]] = {}
        self._repositories: set[str] = set()
        self._values_files: list[Path] = []
        self.untracked: list[Path] = []
        try:
            for source, target in self._copies:
                self._read(source, target)
            self._values_files = sorted(filter(self._is_values_file, self._files[directory]))
            if len(self._values_files) > _MAX_VALUES_FILES:
                self._values_files = []
                raise SourceError(f"it has more values files than the limit of {_MAX_VALUES_FILES}")
        except (SourceError, OSError, ValueError) as error:
            self.errors.append(str(error))
        self.manifests = {
            path for path in self.inputs if path.name.endswith(SUFFIXES) and "templates" in self._parts(path)
        }

    def values_files(self) -> list[Path]:
        return self._values_files

    def _is_values_file(self, path: Path) -> bool:
        parts = self._parts(path)
        own = "templates", "charts", "crds", "tests", "values.yaml", CHART_FILE, _REQUIREMENTS_FILE
        if parts[0] in own or not path.name.endswith((".yaml", ".yml")):
            return False
        if any(self.tree.skips(self.directory.joinpath(*parts[: end + 1])) for end in range(len(parts))):
            return False
        if parts[:-1] == ("ci",) or any("values" in part for part in parts):
            return True
        # A file such as `prod.yaml` is known by its keys.
        with contextlib.suppress(SourceError):
            keys = self._fields(path).keys()
            return "apiVersion" not in keys and bool(keys & self._fields(self.directory / "values.yaml").keys())
        return False

    def _parts(self, path: Path) -> tuple[str, ...]:
        return Path(os.path.relpath(path, self.directory)).parts

    def _read(self, directory: Path, target: Path) -> None:
        if len(self._copies) > _MAX_LOCAL_DEPENDENCIES:
            raise SourceError(f"it has more file:// dependencies than the limit of {_MAX_LOCAL_DEPENDENCIES}")
        found = list(self.tree.walk(directory))
        unreadable = {path for path in found if not self.tree.can_read(path)}
        links = sorted(path for path in unreadable if path.is_symlink())
        self.untracked += unreadable.difference(links)
        files = self._files[directory] = [path for path in found if path not in unreadable]
        self.inputs.update(files, links)
        if links:
            raise SourceError(self.tree.why_unreadable(links[0]))
        self.uses.update(
            path.parent.resolve() for path in files if path.name == CHART_FILE and path.parent != directory
        )
        if directory == self.directory:
            chart = self._fields(directory / CHART_FILE)
            self.is_library = chart.get("type") == "library"
            self._version_constraint = str(chart.get("kubeVersion") or "")
            name = re.sub("[^a-z0-9]+", "-", str(chart.get("name")).lower())
            self._release = name[:_MAX_RELEASE_NAME].strip("-") or self._release
        for file in directory / CHART_FILE, directory / _REQUIREMENTS_FILE:
            fields = self._fields(file)
            if isinstance(listed := fields.get("dependencies"), list):
                kept = [
                    dependency
                    for dependency in listed
                    if not isinstance(dependency, dict) or self._add_dependency(directory, target, dependency)
                ]
                if kept != listed:
                    self._rewritten[file] = fields | {"dependencies": kept}

    def _fields(self, file: Path) -> dict[str, Any]:
        data = read_whole(str(file)) if file.is_file() and self.tree.can_read(file) else b""
        documents = parse_documents(Content(self.tree.show(file), data), is_json=False, on_duplicate=lambda _: None)
        return next((document.value for document in documents if isinstance(document.value, dict)), {})

    def _add_dependency(self, directory: Path, target: Path, dependency: dict[str, Any]) -> bool:
        """Return False if the dependency is left out."""
        name = str(dependency.get("name"))
        repository = str(dependency.get("repository") or "")
        packed = re.compile(rf"{re.escape(name)}-v?\d.*\.tgz")
        is_vendored = any(
            packed.fullmatch(path.name) or self._fields(path / CHART_FILE).get("name") == name
            for path in directory.glob("charts/*")
            if self.tree.can_read(path)
        )
        if repository.startswith("file://"):
            source = Path(os.path.realpath(directory / repository.removeprefix("file://")))
            if not self.tree.can_read(source):
                raise SourceError(self.tree.why_unreadable(source))
            self.uses.add(source)
            if not is_vendored and not any(
                copied == source and to.parent == target / "charts" for copied, to in self._copies
            ):
                self._copies.append((source, target / "charts" / f"local-{len(self._copies)}"))
        elif repository and not is_vendored:
            if not self.tree.allows_remote:
                self.left_out.append(f"the chart {name} in {repository}, which only --allow-remote fetches")
                return False
            self._repositories.add(repository)
        return True

    @staticmethod
    def program() -> list[str] | None:
        return [path] if (path := find_program("helm")) else None

    def build(self, sandbox: Sandbox, program: list[str], values: Path | None) -> bytes:
        chart = self._assemble(sandbox, program)
        # A schema can refer to any URL or file, which helm would fetch.
        command = [*program, "template", self._release, str(chart), "--skip-schema-validation", "--no-hooks"]
        if values:
            # helm splits this flag's value at commas, and would fetch a URL among the parts. So use a plain name.
            copy = sandbox.home / re.sub(r"[^\w.-]", "_", values.name)
            command.append(f"--values={shutil.copyfile(values, copy)}")
        *earlier, last = _kubernetes_versions(self._version_constraint)
        for version in earlier:
            try:
                return sandbox.run(*command, f"--kube-version={version}")
            except SourceError as error:
                if "requires kubeVersion" not in str(error):
                    raise
        return sandbox.run(*command, f"--kube-version={last}")

    def _assemble(self, sandbox: Sandbox, program: list[str]) -> Path:
        """Copy the chart and its dependencies, without any private file for a template's `.Files` to print."""
        if not self._repositories:
            for source, target in self._copies:
                self._copy(source, sandbox.home / target)
            return sandbox.home / "chart"
        # helm packs file:// dependencies itself as it fetches the others, so each keeps its place in the tree.
        targets = {source: sandbox.home / "tree" / source.relative_to(self.tree.boundary) for source in self._files}
        for source, target in targets.items():
            self._copy(source, target)
        for number, url in enumerate(
            sorted(repository for repository in self._repositories if repository.startswith("http"))
        ):
            sandbox.run(*program, "repo", "add", f"repository-{number}", url)
        for target in reversed(targets.values()):
            sandbox.run(*program, "dependency", "build", target)
        return targets[self.directory]

    def _copy(self, source: Path, target: Path) -> None:
        for file in self._files[source]:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if file in self._rewritten:
                copy.write_text(yaml.safe_dump(self._rewritten[file], default_style='"'))
            else:
                shutil.copyfile(file, copy)


def _kubernetes_versions(constraint: str) -> list[str]:
    """The versions to offer helm, which evaluates `kubeVersion`: the default, and those at and beside each bound."""
    versions = [_DEFAULT_KUBERNETES]
    for minor, patch in re.findall(r"\b1\.(\d{1,3})(?:\.(\d{1,3}))?", constraint)[:4]:
        versions += f"1.{minor}.{patch or 0}", f"1.{int(minor) + 1}.0", f"1.{max(int(minor) - 1, 0)}.0"
    return versions
