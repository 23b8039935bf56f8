"""Deciding which errors a change is to blame for, and which of its files were not checked."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from vipline.review.repository.objects import Cause, Identity
from vipline.review.repository.revision import ManifestSource, Revision
from vipline.review.workloads import SupportingObject
from vipline.sources.files.manifests import describe
from vipline.wording import some


@dataclass
class Coverage:
    # Errors that the change brought. They fail the check.
    errors: list[str] = field(default_factory=list)
    # Changed files that could affect Services but were not understood, each with the reason.
    unchecked: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def of_revision(revision: Revision) -> Coverage:
    """With nothing to compare with, only an invalid manifest is an error."""
    coverage = Coverage(warnings=list(dict.fromkeys(revision.warnings)))
    for source in revision.sources():
        for error in () if source.is_optional else source.parsed.errors:
            if error.cause is Cause.INVALID:
                coverage.errors.append(error.message)
            else:
                coverage.warnings.append(f"Not checked: {error.message}")
        coverage.warnings += (f"{source.name} is built without {what}" for what in source.left_out)
    return coverage


def of_change(old: Revision, new: Revision) -> Coverage:
    coverage = Coverage(errors=list(_new_duplicates(old, new)))
    old_digests = {source.digest for source in old.sources()}
    old_documents = {error.fingerprint for source in old.files.values() for error in source.parsed.errors}
    untouched = []
    for source in new.sources():
        if source.digest in old_digests:
            untouched += [source.name] if source.left_out or (source.parsed.errors and not source.is_optional) else []
            continue
        errors = [error for error in source.parsed.errors if error.fingerprint not in old_documents]
        untouched += [source.name] if len(errors) < len(source.parsed.errors) else []
        earlier = old.built.get(source.name) or old.files.get(source.name)
        old_errors = earlier.parsed.errors if earlier else []
        changed = _changed_files(earlier, source)
        for error in errors:
            if error.cause is Cause.NO_PROGRAM:
                coverage.errors.append(error.message)
                coverage.unchecked.append(f"{changed}: a program is missing")
            elif source.is_optional:
                coverage.unchecked += [f"{changed}: {error.message}"] if earlier and not old_errors else []
            elif error.cause is Cause.INCOMPLETE or any(error.is_same_as(old_error) for old_error in old_errors):
                coverage.unchecked.append(f"{changed}: {error.message}")
            else:
                coverage.errors.append(error.message)
        if source.left_out:
            coverage.unchecked.append(f"{changed}: {source.name} is built without {some(source.left_out)}")
        coverage.warnings += source.warnings
    _add_old_errors(old, new, coverage)
    coverage.unchecked += _changed_unsupported_objects(old, new)
    coverage.unchecked += _changed_skipped_files(old, new)
    if untouched:
        errors = [error for source in new.built.values() for error in source.parsed.errors]
        missing = {
            error.message.partition(" cannot be built: ")[2] for error in errors if error.cause is Cause.NO_PROGRAM
        }
        hint = "; ".join(sorted(missing)) or "`vipline status -R -f` says why"
        coverage.warnings.append(f"Not changed, and not fully read: {some(untouched)} ({hint})")
    coverage.unchecked = list(dict.fromkeys(coverage.unchecked))
    return coverage


def _changed_files(old: ManifestSource | None, new: ManifestSource) -> str:
    differing = new.files.items() ^ old.files.items() if old else ()
    return some(sorted({name for name, _ in differing}) or [new.name])


def _add_old_errors(old: Revision, new: Revision, coverage: Coverage) -> None:
    """An error in the old revision never fails the check, or the change that repairs it would fail."""
    new_digests = {source.digest for source in new.sources()}
    for source in (source for source in old.sources() if source.digest not in new_digests):
        later = new.built.get(source.name) or new.files.get(source.name)
        if not later and source.left_out:
            coverage.unchecked.append(f"{source.name}: it is gone, and had {some(source.left_out)}")
        if not source.parsed.errors or (later and later.parsed.errors):
            continue
        error = source.parsed.errors[0]
        if error.cause is Cause.NO_PROGRAM:
            coverage.errors.append(error.message)
        elif later:
            coverage.warnings.append(f"Not compared with the old revision, where {error.message}")
        elif not source.is_optional:
            coverage.unchecked.append(f"{source.name}: it is gone, and {error.message}")


def _changed_unsupported_objects(old: Revision, new: Revision) -> Iterator[str]:
    """An object that only moves to another file has not changed."""
    old_objects = Counter(obj for source in old.sources() for obj in source.parsed.unsupported)
    new_objects = Counter(obj for source in new.sources() for obj in source.parsed.unsupported)
    for revision, other, differing in (new, old, new_objects - old_objects), (old, new, old_objects - new_objects):
        for source in revision.sources():
            counterpart = other.built.get(source.name) or other.files.get(source.name)
            for obj in source.parsed.unsupported:
                if obj in differing and not (counterpart and obj in counterpart.parsed.unsupported):
                    yield f"{_changed_files(counterpart, source)}: {obj.description} is not followed"


def _changed_skipped_files(old: Revision, new: Revision) -> Iterator[str]:
    in_use = {name for source in new.sources() for name in source.files}
    for name, file in sorted((old.skipped | new.skipped).items()):
        if old.skipped.get(name) != new.skipped.get(name) and (name in new.skipped or name not in in_use):
            yield f"{name}: {file.reason}"


def _definitions(revision: Revision) -> dict[tuple[str, Identity], list[str]]:
    """The files that define an object, for each object that one directory defines more than once."""
    found = defaultdict(list)
    for name, source in revision.files.items():
        for identity in source.parsed.objects:
            if not issubclass(identity[0], SupportingObject):
                found[os.path.dirname(name), identity].append(name)
    return {key: names for key, names in found.items() if len(names) > 1}


def _new_duplicates(old: Revision, new: Revision) -> Iterator[str]:
    """Two files of one directory may long have been alternatives. A change that makes them so is a mistake."""
    known = {identity for _, identity in _definitions(old)}
    for (_, identity), names in _definitions(new).items():
        if identity not in known:
            yield f"{names[1]}: {describe(identity)} is already defined in {names[0]}"
