"""Names in `vipline/split` and `vipline/drain` that match no endpoint, and so do nothing."""

from collections.abc import Collection, Iterator

from vipline.did_you_mean import probably_meant
from vipline.resolve.annotations import Balancing, quoted
from vipline.resolve.candidates import Candidate
from vipline.resolve.shares import has_prefix

# Comparing names is slow, and these limits bound the work for a Service of any size.
_MAX_NAMED = 5
_MAX_COMPARED = 200


def unmatched_names(balancing: Balancing, candidates: Collection[Candidate]) -> Iterator[str]:
    if not candidates:
        return
    pods = {candidate.pod_name for candidate in candidates} - {""}
    for prefix, _ in balancing.split:
        if not pods:
            yield "the annotation vipline/split does nothing: the endpoints name no Pods"
        elif not any(has_prefix(pod, prefix) for pod in pods):
            starts = {start for pod in pods for start in _starts(pod, prefix.count("-") + 1)}
            yield (
                f"no Pod matches {quoted(prefix)} in vipline/split, so its share goes to the others. "
                f"That is expected if it is scaled to zero{_nearest(prefix, starts)}"
            )
    known = pods | {candidate.endpoint.address for candidate in candidates} if balancing.drain else pods
    for name in sorted(balancing.drain - known)[:_MAX_NAMED]:
        yield (
            f"no endpoint has the name or address {quoted(name)} in vipline/drain. "
            f"That is expected if it has gone{_nearest(name, known)}"
        )


def _starts(pod_name: str, words: int) -> set[str]:
    parts = pod_name.split("-")
    return {"-".join(parts[:count]) for count in (words, words + 1)}


def _nearest(written: str, names: Collection[str]) -> str:
    meant = probably_meant(written, sorted(names)[:_MAX_COMPARED])
    return f", or did you mean {quoted(meant)}?" if meant else ""
