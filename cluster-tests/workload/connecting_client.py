"""It runs in a Pod, and connects 50 times a second until it reads a line. Then it prints how the attempts ended.

Usage: connecting_client.py ADDRESS
"""

import collections
import contextlib
import json
import select
import socket
import sys
from concurrent.futures import ThreadPoolExecutor


def connect():
    try:
        connection = socket.create_connection((sys.argv[1], 80), 15)
    except OSError as error:
        return type(error).__name__
    # A request that a dying server has already accepted is beyond any Service proxy.
    with connection, contextlib.suppress(OSError):
        connection.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
        connection.recv(512)
    return "connected"


# The proxy may not have heard of the Service yet.
for _ in range(30):
    if connect() == "connected":
        break
    select.select([], [], [], 1)
print("begun", flush=True)
attempts = []
with ThreadPoolExecutor(200) as pool:
    while not select.select([sys.stdin], [], [], 0.02)[0]:
        attempts.append(pool.submit(connect))
print(json.dumps(collections.Counter(attempt.result() for attempt in attempts)))
