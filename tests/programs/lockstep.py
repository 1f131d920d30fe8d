"""Two ranks that wait for each other at every step, as in a collective, and give up after some seconds.

Given a folder, they leave a file there once they step, and go on until there is one named `woken`.
"""

import itertools
import os
import socket
import sys
import time
from pathlib import Path

steps, patience = int(sys.argv[1]), float(sys.argv[2])
folder = Path(sys.argv[3]) if sys.argv[3:] else None
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    peer = socket.create_server(address).accept()[0]
else:
    while (peer := socket.socket()).connect_ex(address):
        time.sleep(0.05)
peer.settimeout(patience)
for step in itertools.count(1):
    time.sleep(0.1)
    mine = b"!" if step >= steps and (not folder or (folder / "woken").exists()) else b"."
    peer.sendall(mine)
    if not (theirs := peer.recv(1)):
        raise ConnectionError("Connection closed by peer")
    if os.environ["RANK"] == "0":
        print(f"step={step} loss={1 + 20 / (step + 5):.5f}")
        if folder:
            (folder / f"began.{sys.argv[2]}").touch()
    if mine == theirs == b"!":
        break
