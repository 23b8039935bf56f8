"""Long-lived connections that keep endpoints far from their shares. A share applies to new connections only."""

from collections import Counter, defaultdict

from vipline.diagnose.doctor.context import Context
from vipline.diagnose.doctor.services import kubectl
from vipline.impact.consequences import percent
from vipline.model import Endpoint, Forward, Kind
from vipline.report import plural
from vipline.report.diagnosis import Note, Results
from vipline.wording import some

# An endpoint is starved if its share is at least this many connections, and it has at most this fraction of them.
_MIN_EXPECTED = 3
_STARVED_FRACTION = 0.25
_MAX_NOTES = 5
_MAX_AGE = "a maximum connection age on the server (gRPC's MaxConnectionAge, nginx's keepalive_time)"


def check_balance(context: Context) -> Results:
    open_flows: dict[str, Counter[Endpoint]] = defaultdict(Counter)
    for key, counts in context.traffic.flows.items():
        if key.endpoint and counts.open:
            open_flows[key.service][key.endpoint] += counts.open
    notes = []
    for frontend in context.frontends:
        is_tcp_port = frontend.kind is Kind.CLUSTER_IP and frontend.key.protocol == "tcp"
        if is_tcp_port and isinstance(frontend.pod, Forward) and frontend.service in open_flows:
            notes += _judge_pool(context, frontend.service, frontend.pod, open_flows[frontend.service])
    yield from notes[:_MAX_NOTES]
    if len(notes) > _MAX_NOTES:
        yield Note(
            "balance", f"{len(notes) - _MAX_NOTES:,} more ports are as unbalanced: name a Service to see its own"
        )


def _judge_pool(context: Context, service: str, pool: Forward, open_flows: Counter[Endpoint]) -> list[Note]:
    def named(endpoint: Endpoint) -> str:
        return context.names_of(service, endpoint).after(endpoint)

    notes = []
    if drained := [endpoint for endpoint in pool.drained if open_flows[endpoint]]:
        count = plural(sum(open_flows[endpoint] for endpoint in drained), "open connection")
        pod = context.names_of(service, drained[0]).pod or "POD"
        delete = kubectl(f"{service.partition('/')[0]}/{pod}", "delete pod")
        text = f"{service} still has {count} to drained {some(map(named, drained))}"
        notes.append(Note("balance", f"{text}. To move them, set {_MAX_AGE}, or run `{delete}`"))
    # Affinity and hashes spread clients, not connections.
    if pool.affinity or pool.hashing:
        return notes
    total = sum(open_flows[endpoint] for endpoint in pool.endpoints)
    starved = [
        f"{named(endpoint)} has {open_flows[endpoint]:,}, though its share is {percent(share)}"
        for endpoint, share in pool.shares().items()
        if share * total >= _MIN_EXPECTED and open_flows[endpoint] <= _STARVED_FRACTION * share * total
    ]
    if starved:
        text = f"of {plural(total, 'open connection')} to {service}, {some(starved, 2)}"
        notes.append(Note("balance", f"{text}. Long-lived connections stay where they are: set {_MAX_AGE}"))
    return notes
