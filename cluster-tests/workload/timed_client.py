"""It runs in a Pod, uses Services for a while without ever waiting for an attempt, and prints how each one went.

Usage: timed_client.py DNS_ADDRESS WEB_ADDRESS KEEP_ALIVE_ADDRESS SECONDS
"""

import json
import socket
import sys
import threading
import time

DNS, WEB, KEEP_ALIVE, SECONDS = sys.argv[1:]
QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\3web\7default\3svc\7cluster\5local\0\0\1\0\1"
END = time.time() + float(SECONDS)
attempts = []


def ask(connection):
    connection.sendall(b"\n")
    if not connection.recv(200):
        raise ConnectionError("closed")


def connect():
    with socket.create_connection((WEB, 80), 10) as connection:
        ask(connection)


def look_up():
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.settimeout(2)
        resolver.sendto(QUERY, (DNS, 53))
        resolver.recv(512)


def keep_alive():
    with socket.create_connection((KEEP_ALIVE, 80), float(SECONDS)) as connection:
        while time.time() < END:
            ask(connection)
            time.sleep(0.5)


def record(attempt):
    start, error = time.time(), ""
    try:
        attempt()
    except OSError as failure:
        error = type(failure).__name__
    attempts.append({"kind": attempt.__name__, "start": start, "end": time.time(), "error": error})


def begin(*kinds):
    threads = [threading.Thread(target=record, args=(kind,)) for kind in kinds]
    for thread in threads:
        thread.start()
    time.sleep(0.1)
    return threads


threads = begin(*[keep_alive] * 30)
print("begun", flush=True)
while time.time() < END:
    threads += begin(connect, look_up)
for thread in threads:
    thread.join()
print(json.dumps(attempts))
