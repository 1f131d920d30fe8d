"""Serves a run's report and logs, on loopback."""

import shutil
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import unquote, urlsplit

from farm.model.paths import RunFolder
from farm.util.errors import InputError


def serve_folder(folder: RunFolder, port: int) -> None:
    root = folder.path.resolve()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            # A request for another host comes from a web page that has pointed its own name at this machine.
            if self.headers.get("Host", "").rsplit(":", 1)[0] not in ("127.0.0.1", "localhost"):
                self.send_error(403)
                return
            name = unquote(urlsplit(self.path).path).replace("\0", "").lstrip("/") or folder.report.name
            path = (root / name).resolve()
            own = path.is_relative_to(root / folder.stages.name) or path in (
                root / "report.html",
                root / "result.json",
                root / "farm.log",
            )
            if not (own and path.is_file()):
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header(
                "Content-Type", f"text/{'html' if path == root / 'report.html' else 'plain'}; charset=utf-8"
            )
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            with suppress(OSError), path.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

        def log_message(self, format: str, *args: Any) -> None:
            """Logs nothing, because the report reloads itself and would fill the terminal."""

    try:
        server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
    except OSError as error:
        raise InputError(f"cannot serve on port {port}: {error.strerror}") from None
    with server, suppress(KeyboardInterrupt):
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        server.serve_forever()
