"""A TCP connection that carries a runner's events to the monitor, and its answers back.

A Ray call for each step would keep two cores busy at 64 stages, and delay their stops. A connection needs a token that
is handed out through Ray, and nothing that arrives on it is unpickled. If it fails, the runner uses Ray calls.
"""

import secrets
import socket
import socketserver
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

Answer = tuple[int, str | None]
"""How many bytes of events have been judged, and an instruction for the runner, if any."""
Ingest = Callable[[int, bytes], Answer]

_REQUEST, _ANSWER = struct.Struct("!qI"), struct.Struct("!q32p")
_TOKEN_BYTES = 32
_CONNECT_SECONDS, _ANSWER_SECONDS = 1.0, 30.0


@dataclass(frozen=True)
class Ticket:
    address: tuple[str, int]
    token: bytes


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data


class EventSocketServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, host: str) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, 0), socketserver.BaseRequestHandler)
        self._address = host, self.server_address[1]
        self._admitted: dict[bytes, Ingest] = {}
        threading.Thread(target=self.serve_forever, args=[None], daemon=True).start()

    def admit(self, ingest: Ingest) -> Ticket:
        """Returns a ticket that opens one connection, whose events go to `ingest`."""
        token = secrets.token_bytes(_TOKEN_BYTES)
        self._admitted[token] = ingest
        return Ticket(self._address, token)

    def finish_request(self, request: object, client_address: object) -> None:
        assert isinstance(request, socket.socket)
        with suppress(OSError):
            request.settimeout(_ANSWER_SECONDS)
            ingest = self._admitted.pop(_receive(request, _TOKEN_BYTES), None)
            request.settimeout(None)
            while ingest:
                offset, size = _REQUEST.unpack(_receive(request, _REQUEST.size))
                judged, order = ingest(offset, _receive(request, size))
                request.sendall(_ANSWER.pack(judged, (order or "").encode()))


class EventSocket:
    """The runner's end. Every method may raise OSError."""

    def __init__(self, ticket: Ticket) -> None:
        self._connection = socket.create_connection(ticket.address, _CONNECT_SECONDS)
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection.settimeout(_ANSWER_SECONDS)
        self._connection.sendall(ticket.token)

    def ingest(self, offset: int, data: bytes) -> Answer:
        self._connection.sendall(_REQUEST.pack(offset, len(data)) + data)
        judged, order = _ANSWER.unpack(_receive(self._connection, _ANSWER.size))
        return judged, order.decode() or None

    def close(self) -> None:
        self._connection.close()
