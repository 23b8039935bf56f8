"""It runs in a Pod, and keeps using Services. Whoever connects to its port 8080 gets the counts so far.

Usage: client.py DNS_ADDRESS WEB_ADDRESS [WEB_IPV6_ADDRESS]
"""

import json
import socket
import sys
import threading
import time

DNS, WEB, *WEB_6 = sys.argv[1:]
# It is long enough for a busy machine. A lost packet still shows, since a query is never sent again.
SECONDS = 10
QUERY = b"\0\1\1\0\0\1\0\0\0\0\0\0\3web\7default\3svc\7cluster\5local\0\0\1\0\1"
kept = []


def ask(connection):
    connection.sendall(b"\n")
    if not connection.recv(200):
        raise ConnectionError("closed")


def connect(address=WEB):
    with socket.create_connection((address, 80), SECONDS) as connection:
        ask(connection)


def look_up():
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.settimeout(SECONDS)
        resolver.connect((DNS, 53))
        resolver.send(QUERY)
        if not resolver.recv(512).endswith(socket.inet_aton(WEB)):
            raise ConnectionError("the answer is wrong")


def use_open_connection():
    connection = kept.pop() if kept else socket.create_connection((WEB, 80), SECONDS)
    ask(connection)
    kept.append(connection)


def repeat(count, attempt):
    while True:
        try:
            attempt()
            count["answered"] += 1
        except OSError as error:
            count["failures"].append(f"{time.strftime('%T')} {error}")
        time.sleep(0.02)


streams = {"connection": connect, "query": look_up, "open connection": use_open_connection}
if WEB_6:
    streams["IPv6 connection"] = lambda: connect(*WEB_6)
counts = {kind: {"answered": 0, "failures": []} for kind in streams}
for kind, attempt in streams.items():
    threading.Thread(target=repeat, args=(counts[kind], attempt), daemon=True).start()
with socket.create_server(("", 8080)) as listener:
    while True:
        with listener.accept()[0] as reader:
            reader.sendall(json.dumps(counts).encode())
