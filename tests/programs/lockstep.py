"""Two ranks that wait for each other at every step, as in a collective, and give up after some seconds."""

import os
import socket
import sys
import time

steps, patience = int(sys.argv[1]), float(sys.argv[2])
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    peer = socket.create_server(address).accept()[0]
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
peer.settimeout(patience)
for step in range(1, steps + 1):
    time.sleep(0.1)
    peer.sendall(b".")
    if not peer.recv(1):
        raise ConnectionError("Connection closed by peer")
    if os.environ["RANK"] == "0":
        print(f"step={step} loss={1 + 20 / (step + 5):.5f}")
