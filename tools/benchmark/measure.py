"""One proxy's start, changes, memory and connections, judged by real packets."""

import os
import random
import re
import socket
import statistics
import struct
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmark.clusters import Objects, address_of, pod_addresses
from lab import Lab, traffic
from support.manifests import endpoint_slice

Row = dict[str, Any]


def answer(lab: Lab, number: int, seconds: float) -> str:
    with traffic.dial(lab, "client", address_of(number), 80, "tcp") as sock:
        sock.settimeout(seconds)
        try:
            sock.send(b"?")
            return sock.recv(100).decode().partition(" ")[0]
        except OSError:
            return ""


def seconds_until(condition: Callable[[], bool], started: float, timeout: float, pause: float = 0.0002) -> float | None:
    while not condition():
        if time.monotonic() - started > timeout:
            return None
        time.sleep(pause)
    return time.monotonic() - started


def megabytes(process: subprocess.Popen[bytes], field: str = "VmRSS") -> float:
    """Of the process alone. Both proxies start short-lived children in some modes."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1000


def cpu_seconds(process: subprocess.Popen[bytes]) -> float:
    threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(path.read_text().split()[0]) for path in threads) / 1e9


def kernel_seconds(process: subprocess.Popen[bytes]) -> float:
    """The kernel's part of `cpu_seconds`. It is sampled at timer ticks, so it suits only long measurements."""
    return int(Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[12]) / os.sysconf("SC_CLK_TCK")


def start_seconds(lab: Lab, services: int, started: float, timeout: float) -> float | None:
    sample = [services - 1, 0, *random.Random(1).sample(range(services), min(services, 20))]
    return seconds_until(lambda: all(answer(lab, number, 0.02) for number in sample), started, timeout, 0.02)


def change_milliseconds(
    lab: Lab,
    update: Callable[..., None],
    originals: Callable[[int], Objects],
    services: int,
    changes: int,
    timeout: float,
) -> Row:
    """From the write to the API to the first connection that reaches the new endpoint."""
    numbers = random.Random(3).sample(range(services), min(changes, services))
    times = []
    for number in numbers:
        (moved,), started = pod_addresses(4_000_000 + number, 1), time.monotonic()
        update(endpoint_slice(f"s{number}", [moved], protocols=["TCP"]))
        took = seconds_until(lambda number=number, moved=moved: answer(lab, number, 0.02) == moved, started, timeout)
        times.append(1000 * (took or timeout))
        time.sleep(0.1)
    for number in numbers:
        update(originals(number)[1])
    return {"change_median_ms": statistics.median(times), "change_max_ms": max(times)}


def replacement_milliseconds(
    lab: Lab, update: Callable[..., None], originals: Callable[[int], Objects], services: int, changes: int
) -> float:
    """Like a change, but every endpoint gets a new address, so that weights and hashes have as many to share out."""
    numbers = random.Random(4).sample(range(services), min(changes, services))
    times = []
    for number in numbers:
        changed = originals(number)[1]
        moved = pod_addresses(3_900_000 + 100 * len(times), len(changed["endpoints"]))
        for endpoint, address in zip(changed["endpoints"], moved, strict=True):
            endpoint["addresses"] = [address]
        started = time.monotonic()
        update(changed)
        took = seconds_until(lambda number=number, moved=moved: answer(lab, number, 0.02) in moved, started, 60)
        times.append(1000 * (took or 60))
        time.sleep(0.1)
    for number in numbers:
        update(originals(number)[1])
    return statistics.median(times)


def connect_ratio(lab: Lab, services: int) -> float:
    """Through a Service against straight to an endpoint, in turns, so that noise falls on both."""
    samples: dict[bool, list[float]] = {True: [], False: []}
    rng = random.Random(2)
    with lab.inside("client"):
        for _ in range(40):
            targets = (address_of(rng.randrange(services)), 80), ("10.128.0.1", 8080)
            with lab.servers.turn:  # their thread would add its own time to both
                for target in targets * 20:
                    samples[target[1] == 80].append(_connect_seconds(target))
            time.sleep(0.02)
    return statistics.median(samples[True]) / statistics.median(samples[False])


def _connect_seconds(target: tuple[str, int]) -> float:
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        started = time.perf_counter()
        sock.connect(target)
        return time.perf_counter() - started


def idle_percent(process: subprocess.Popen[bytes], seconds: float) -> float:
    before = cpu_seconds(process)
    time.sleep(seconds)
    return 100 * (cpu_seconds(process) - before) / seconds


def progress(text: str) -> None:
    os.write(2, f"{time.strftime('%X')} {text}\n".encode())
